"""What every callback must do, in every trainer. A new built-in is picked up from the registry."""

import atexit
import gc
import io
import json
import pickle
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch

import stepwatch as sw
from stepwatch.config.loading import load_config
from stepwatch.config.registry import CALLBACKS
from stepwatch.engine.saved_state import save_callbacks
from tests.support import toy
from tests.support.hosts import HOSTS, OBSERVED, WAYS
from tests.support.hosts.job import Job
from tests.support.table import is_supported

# Arguments that make a callback install and remember all that it can.
ARGUMENTS = {
    "grad_monitor": "{log_layer_grad_norms: true, every: {elapsed: 1h}}",
    "speed_monitor": "{count_flops: true}",
    "training_state_monitor": "{config: {local_norm_format: log, update_ratio_format: log}}",
    "activation_monitor": "{every: 1}",
    "profiler": "{schedule: 3}",
    "xid": "{kernel_log: stepwatch.yaml}",
    "non_finite_guard": "{keep_batch: true}",
    "checkpoint_saver": "{save_interval: {elapsed: 1h}, monitor: train/loss}",
    "preemption": "{flag_dir: flags, job_id: 1, time_limit: 1h}",
}
REQUIRED = {
    "compression": "{recipe: [magnitude_pruning_modifier: {final_sparsity: 0.5, end: 3}, "
    "quantization_modifier: {start: 2, in_place: false}]}",
    "early_stopper": "{monitor: train/loss, patience: 100}",
    "mlperf_callback": "{root_folder: submission, index: 0}",
    "threshold_stopper": "{monitor: train/loss, threshold: 0}",
}
CASES = [(name, REQUIRED.get(name, "")) for name in CALLBACKS.built_in] + list(ARGUMENTS.items())


def cases(*, resuming=False):
    """In the further ways in, all callbacks that the docs allow there run together."""
    for way in HOSTS.params:
        for case in CASES:
            yield pytest.param(
                *way.values, [case], marks=way.marks, id=" ".join([*way.values, *case])
            )
    for way in WAYS.params:
        (name,) = way.values
        if not (resuming and name in (*OBSERVED, "deepspeed.watched")):
            chosen = {key: value for key, value in CASES if is_supported(key, name)}
            yield pytest.param(name, list(chosen.items()), marks=way.marks, id=name)


every_case = pytest.mark.parametrize(("way", "chosen"), list(cases()))


@pytest.fixture
def host(way):
    host = HOSTS[way]

    def run(run_dir, *, steps, **options):
        return host.run(Job(steps=steps, accumulate=2), run_dir, **options)

    run.model = host.Model
    return run


@pytest.fixture
def build(chosen):
    path = Path("stepwatch.yaml").absolute()
    path.write_text("callbacks:\n" + "".join(f"  {key}: {value}\n" for key, value in chosen))
    return lambda: load_config(path).callbacks


class Probe(sw.Callback):
    """Gets hold of the run, and of its neighbours' state as the run starts."""

    def __init__(self, neighbours, crash_at=None):
        self._neighbours, self._crash_at = neighbours, crash_at

    def on_start(self, run):
        self.run = run
        self.state_at_start = save_callbacks(self._neighbours)

    def on_batch_end(self, run):
        if run.step == self._crash_at:
            raise ZeroDivisionError

    critical = True


def installed(model):
    modules = [torch.nn.modules.module, torch.optim.Optimizer.__init__.__globals__]
    owners = [*map(vars, model.modules()), vars(modules[0]), modules[1]]
    return {
        "threads": set(threading.enumerate()),
        "signals": [
            signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
        ],
        "hooks": [
            len(v) for owner in owners for k, v in owner.items() if k.endswith("_hooks") and v
        ],
        "tensor hooks": [
            (p._backward_hooks, p._post_accumulate_grad_hooks or None) for p in model.parameters()
        ],
        "files": {file.path for file in psutil.Process().open_files()},
        "children": {child.pid for child in psutil.Process().children()},
        "patches": [
            torch.autograd.backward,
            torch.amp.GradScaler.step,
            torch.nn.utils.clip_grad._get_total_norm,
            torch.utils.data.DataLoader.__iter__,
            sys.exit,
        ],
        "others": (sys.excepthook, sys.stdout, sys.stderr, gc.isenabled(), len(gc.callbacks)),
    }


@every_case
def test_it_builds_from_yaml_and_runs_without_failing(host, build, run_dir):
    callbacks = build()
    host(run_dir, steps=7, callbacks=callbacks, defaults=False)
    (start,) = toy.manifest(run_dir)["starts"]
    assert (start["status"], start["end_step"]) == ("finished", 7)
    for cost in (start["callbacks"][type(each).__name__] for each in callbacks):
        assert cost["failures"] == 0 < cost["seconds"]


@pytest.mark.parametrize(("way", "chosen"), list(cases(resuming=True)))
def test_its_state_is_plain_and_is_restored_into_a_new_instance(host, build, run_dir):
    first, second = build(), build()
    checkpoint = host(run_dir, steps=4, callbacks=first, saves=True).checkpoint()
    state = save_callbacks(first)
    torch.save(state, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state
    assert json.loads(json.dumps(state)) == state

    probe = Probe(second)
    host(run_dir, steps=6, callbacks=[probe, *second], checkpoint=checkpoint)
    assert probe.state_at_start == state
    assert list(toy.series(run_dir, "train/loss")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@every_case
@pytest.mark.parametrize("crash_at", [None, 1, 3])
def test_it_closes_twice_and_leaves_nothing_behind(
    way, host, build, run_dir, crash_at, monkeypatch
):
    host(run_dir, steps=1, defaults=False)  # Whatever the trainer itself installs for good.
    at_exit = []

    def unregister(function):
        at_exit[:] = [each for each in at_exit if each != function]

    monkeypatch.setattr(atexit, "register", lambda function, *_, **__: at_exit.append(function))
    monkeypatch.setattr(atexit, "unregister", unregister)
    model = host.model()
    seen = torch.nn.Module() if "deepspeed" in way else model  # DeepSpeed leaves hooks of its own.
    before = installed(seen)
    callbacks = build()
    assert installed(seen) == before

    probe = Probe(callbacks, crash_at)
    options = {"model": model, "steps": 4, "callbacks": [*callbacks, probe]}
    if crash_at:
        with pytest.raises(ZeroDivisionError):
            host(run_dir, sinks=[sw.Console()], **options)
    else:
        host(run_dir, sinks=[sw.Console()], **options)
    assert installed(seen) == before
    assert not [each for each in at_exit if "stepwatch" in each.__module__]

    for callback in callbacks:
        callback.on_close(probe.run)
    assert installed(seen) == before


@every_case
def test_it_pickles_before_and_after_a_run(host, build, run_dir):
    callbacks = pickle.loads(pickle.dumps(build()))
    host(run_dir, steps=2, callbacks=callbacks)
    assert save_callbacks(pickle.loads(pickle.dumps(callbacks))) == save_callbacks(callbacks)
