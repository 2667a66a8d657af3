"""A launch in a forked process, which diverges, fails to write and is killed as it is told to.

Before each operation on the checkpoint folder, it checks what a kill there would leave behind.
"""

import errno
import importlib
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass

import torch
import torch._dynamo
from safetensors.torch import load_file

import stepwatch as sw
from stepwatch.checkpoint.storage.local import LocalStore
from stepwatch.hosts.common.export import export
from tests.support import toy

KILLED, BROKEN = 9, 70
_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "open")
_FORK = multiprocessing.get_context("fork")
# Or each fork would import them.
for module in ("hosts.loop.watch", "hosts.loop.saved_objects", "backends.torch.state.staging"):
    importlib.import_module(f"stepwatch.{module}")


@dataclass
class Script:
    """What stays the same in all launches."""

    save_every: int
    keep: int
    scores: list[int | None]
    """The evaluation's result after each step, repeating. `None` means that there is none."""
    saves_before_scoring: bool

    def score(self, step):
        return self.scores[step % len(self.scores)]


@dataclass
class Orders:
    """One launch. Steps are counted from its start, and operations from 1."""

    steps: int
    diverges_at: int | None = None
    sigterm_at: int | None = None
    killed_at_operation: int | None = None
    failing_operations: range = range(0)


class Folder:
    """Checks the invariants, and remembers across processes what the folder has held."""

    def __init__(self, run_dir):
        self.run_dir, self.store = run_dir, LocalStore(run_dir / "checkpoints")
        self.best, self._had_sound = _FORK.RawValue("d", math.inf), _FORK.RawValue("b", False)
        self._is_clean = {}

    def check(self):
        entries = self.store.entries()
        damage = {each.name: self.store.damage(each) for each in entries}
        assert not any(damage.values()), damage

        has_sound = any(self._is_sound(each) for each in entries)
        assert has_sound or not self._had_sound.value, f"none of {list(damage)} is sound"
        self._had_sound.value = has_sound

        scores = [self.store.scores(each.name).get("eval/loss", math.inf) for each in entries]
        assert min(scores, default=math.inf) <= self.best.value, f"the best is not in {damage}"
        self.best.value = min(scores, default=math.inf)

    def _is_sound(self, entry):
        if entry.manifest.id not in self._is_clean:
            out = self.run_dir.with_name("weights.safetensors")
            export(self.store.location(entry.name), out)
            self._is_clean[entry.manifest.id] = not load_file(out)["poison"].item()
        return self._is_clean[entry.manifest.id] and not self.store.suspicion(entry.name)


class Guard(sw.Callback):
    """Doubts the run while its weights are poisoned, and asks for a rollback after four steps."""

    critical = True
    restore_on_rollback = False

    _since: int | None = None

    def on_start(self, run):
        run.health.doubt(self, self._since)

    def on_step_end(self, run):
        self._since = (self._since or run.step) if run.model.poison else None
        run.health.doubt(self, self._since)
        if self._since and run.step >= self._since + 3:
            run.request_rollback("the weights are poisoned")

    def on_after_rollback(self, run):
        self._since = None
        run.health.doubt(self, None)

    def state_dict(self):
        return {"since": self._since}

    def load_state_dict(self, state):
        self._since = state["since"]


def launch(folder, script, orders):
    """Return the exit code, and the best score that the launch logged."""
    scored = _FORK.RawValue("d", math.inf)
    process = _FORK.Process(target=_child, args=(folder, script, orders, scored))
    process.start()
    process.join(120)
    process.kill()
    trace = folder.run_dir.with_name("traceback.txt")
    assert not trace.exists(), trace.read_text()
    return process.exitcode, scored.value


def _child(folder, script, orders, scored):
    logging.disable(logging.WARNING)
    sys.addaudithook(_Disk(folder, orders))
    try:
        _train(folder.run_dir, script, orders, scored)
    except (sw.CheckpointError, sw.GuardError):
        if not orders.failing_operations:
            _give_up(folder)
        os._exit(1)
    except Exception:
        _give_up(folder)


def _give_up(folder):
    folder.run_dir.with_name("traceback.txt").write_text(traceback.format_exc())
    os._exit(BROKEN)


def _train(run_dir, script, orders, scored):
    model = toy.Regressor()
    model.register_buffer("poison", torch.zeros(()))
    saver = sw.CheckpointSaver(
        save_interval=script.save_every, num_checkpoints_to_keep=script.keep, monitor="eval/loss"
    )
    callbacks = [Guard(), sw.Rollback(every=20, max_rollbacks=99), sw.Preemption(), saver]
    _, watch = toy.watch(run_dir, model, callbacks=callbacks, defaults=False, total_steps=10**6)
    with watch:
        first, data = watch.clock.step, toy.batches(5)
        batches = iter(lambda: data[0], None) if script.saves_before_scoring else None
        for batch in batches or watch.batches(data, steps=10**6):
            number = watch.clock.step - first + 1
            if number > orders.steps:
                break
            if number == orders.sigterm_at:
                os.kill(os.getpid(), signal.SIGTERM)
            watch.backward(model(*batch))
            model.poison += number == orders.diverges_at
            watch.step()
            if (score := script.score(watch.clock.step)) is not None:
                score += 100 * bool(model.poison)
                with watch.evaluating():
                    watch.log({"loss": score})
                scored.value = min(scored.value, score)


class _Disk:
    """An audit hook, which Python calls before each file operation."""

    def __init__(self, folder, orders):
        self._folder, self._orders = folder, orders
        self._count, self._lock, self._is_checking = 0, threading.RLock(), False

    def __call__(self, event, arguments):
        if event not in _CHANGES or (event == "open" and not arguments[2] & os.O_CREAT):
            return
        path = str(arguments[event == "os.symlink"])
        # `rmtree` uses paths that are relative to an open folder.
        if not (path.startswith(str(self._folder.store.root)) or "/" not in path):
            return
        with self._lock:
            if not self._is_checking:
                self._before_operation(event)

    def _before_operation(self, event):
        self._count += 1
        if event in ("os.rename", "os.remove"):  # Nothing else touches a committed checkpoint.
            self._is_checking = True
            try:
                self._folder.check()
            except Exception:
                _give_up(self._folder)
            self._is_checking = False
        if self._count == self._orders.killed_at_operation:
            os._exit(KILLED)
        if self._count in self._orders.failing_operations:
            raise OSError(errno.EIO, "Input/output error")
