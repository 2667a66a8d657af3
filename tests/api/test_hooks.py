"""What the built-in callbacks and sinks do, a user's own can do."""

import collections
import concurrent.futures
import copy
import gzip
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import stepwatch as sw
from stepwatch.checkpoint import save_job
from stepwatch.checkpoint.inspection import verify
from stepwatch.engine.outputs import Outputs
from tests.support import toy
from tests.support.callbacks import Ask, Keep
from tests.support.faults import BadLoss
from tests.support.hosts.job import Job
from tests.support.hosts.reference import expected_rows


class Notes(sw.Callback):
    critical = True

    def __post_init__(self):
        self.notes = []


@pytest.mark.parametrize("defaults", [True, False])
def test_the_loss_and_norm_of_this_step_are_floats(host, run_dir, defaults):
    class Early(Notes):
        def on_before_update(self, run):
            self.notes.append((run.loss, run.grad_norm))

    host.run(Job(accumulate=2), run_dir, callbacks=[early := Early()], defaults=defaults)
    assert {type(value) for pair in early.notes for value in pair} == {float}
    expected = [(row["train/loss"], row["grad/norm"]) for row in expected_rows(Job())]
    np.testing.assert_allclose(early.notes, expected, rtol=1e-4)


def test_a_callback_that_needs_vitals_has_the_norm_at_the_end_of_the_step(run_dir):
    class Late(Notes):
        def on_step_end(self, run):
            self.notes.append(run.grad_norm)

    class Declared(Late):
        needs = ("vitals",)

    options = {"defaults": False, "clip_norm": 0.1}
    toy.train(run_dir, callbacks=[late := Declared(), sw.GradMonitor()], **options)
    assert late.notes == toy.values(run_dir, "grad/norm")
    with pytest.raises(sw.StepwatchError, match=r'needs = \("vitals",\)'):
        toy.train(run_dir, callbacks=[Late()], **options)


class Committed(Notes):
    def on_checkpoint(self, run, checkpoint):
        ((_, damage, _),) = verify(checkpoint.location)
        self.notes.append((checkpoint, damage, run.step))


def test_each_committed_checkpoint_is_announced_once_and_is_whole(host, run_dir):
    saver = sw.CheckpointSaver(save_interval=2, num_checkpoints_to_keep=1)
    host.run(Job(steps=5), run_dir, callbacks=[saver, committed := Committed()])
    names = {2: "ep0-ba2", 4: "ep1-ba4", 5: "ep1-ba5"}
    assert [(each, damage) for each, damage, _ in committed.notes] == [
        (sw.Checkpoint(step, str(run_dir / "checkpoints" / name), False, True), None)
        for step, name in names.items()
    ]


def test_a_background_save_is_announced_long_before_the_next_one(run_dir):
    class AwaitCommit(sw.Callback):
        def on_step_end(self, run):
            while run.step == 3 and not (run_dir / "checkpoints" / "latest").exists():
                time.sleep(0.01)
            time.sleep(0.02 * (not committed.notes))

    committed = Committed()
    callbacks = [sw.CheckpointSaver(save_interval=1000), Ask("save", 2), AwaitCommit(), committed]
    toy.train(run_dir, 200, callbacks=callbacks)
    (first, _, announced_at), (last, _, _) = committed.notes
    assert (first.step, last.step) == (2, 200)
    assert announced_at < 200


def test_a_failed_save_is_not_announced(run_dir, monkeypatch):
    def sync(path, original=save_job.sync):
        if failing.notes:
            raise OSError("the disk is gone")
        original(path)

    class Failing(Notes):
        def on_checkpoint(self, run, checkpoint):
            self.notes.append(checkpoint.step)

    monkeypatch.setattr(save_job, "RETRY_WAITS_S", ())
    monkeypatch.setattr(save_job, "sync", sync)
    with pytest.raises(sw.CheckpointError):
        toy.train(run_dir, 4, callbacks=[sw.CheckpointSaver(save_interval=2), failing := Failing()])
    assert failing.notes == [2]


class Average(sw.Callback):
    """Its tensors exist only from the first update on."""

    def __post_init__(self):
        self.weights, self.updates, self.after, self.restored = None, 0, {}, None

    def on_after_update(self, run):
        now = [each.detach().clone() for each in run.model.parameters()]
        self.weights = [a.lerp_(b, 0.5) for a, b in zip(self.weights or now, now, strict=True)]
        self.updates += 1
        self.after[run.step] = copy.deepcopy(self.state_dict())

    def on_after_rollback(self, run):
        self.restored = copy.deepcopy(self.state_dict())

    def state_dict(self):
        return {"weights": self.weights, "updates": self.updates}

    def load_state_dict(self, state):
        self.weights, self.updates = state["weights"], state["updates"]


class Counter(sw.Callback):
    _steps = 0

    def on_step_end(self, run):
        self._steps += 1

    def state_dict(self):
        return {"steps": np.int64(self._steps)}

    def load_state_dict(self, state):
        self._steps = int(state["steps"])


def test_a_rollback_restores_state_with_tensors_and_leaves_counters(host, run_dir):
    class Rewound(Counter):
        restore_on_rollback = True

    class Kept(Average):
        restore_on_rollback = False

    average, kept, counter, rewound = Average(), Kept(), Counter(), Rewound()
    callbacks = [average, kept, counter, rewound, sw.Rollback(20), Ask("rollback", 45)]
    host.run(Job(steps=47), run_dir, callbacks=callbacks, defaults=False)
    (incident,) = sw.read_incidents(run_dir)
    assert incident["evidence"]["restored_step"] == 20
    torch.testing.assert_close(average.restored, average.after[20], rtol=0, atol=0)
    torch.testing.assert_close(kept.restored, kept.after[45], rtol=0, atol=0)
    assert (counter.state_dict()["steps"], rewound.state_dict()["steps"]) == (47, 22)


def test_tensors_that_were_made_after_the_snapshot_are_dropped_by_a_rollback(run_dir):
    toy.train(run_dir, callbacks=[average := Average(), sw.Rollback(), Ask("rollback", 4)])
    assert average.restored == {"weights": None, "updates": 0}


def test_a_state_that_cannot_be_rolled_back_is_told_and_ends_no_run(run_dir, said):
    class EmptyAtFirst(Average):
        def state_dict(self):
            return super().state_dict() if self.weights else {}

    class Broken(Counter):
        def state_dict(self):
            raise ZeroDivisionError

    callbacks = [EmptyAtFirst(), Broken(), sw.Rollback(), Ask("rollback", 4)]
    assert toy.train(run_dir, callbacks=callbacks).clock.step == 6
    assert len(said("EmptyAtFirst is not rolled back")) == len(said("Broken.state_dict")) == 1


def test_a_users_own_rollback_resets_the_guards(run_dir):
    class Own(Notes):
        def on_start(self, run):
            run.health.can_roll_back = True

        def on_rollback(self, run):
            self.notes.append(run.step)
            run.announce_rollback()

    guard = sw.NonFiniteGuard(max_consecutive=2)
    toy.train(run_dir, callbacks=[own := Own(), guard, BadLoss([2, 3, 4, 5])])
    assert own.notes == [3, 5]


class Files(sw.Sink):
    def __post_init__(self):
        self.files = {}

    def write_file(self, name, path):
        self.files[name] = path.read_bytes() if path.is_file() else None


def test_artifacts_reach_the_run_folder_and_the_sinks(run_dir, tmp_path):
    class Writes(Notes):
        def on_finish(self, run):
            (outside := tmp_path / "outside.txt").write_text("copied")
            run.artifacts.write("notes/a.txt", "größe")
            run.artifacts.copy(outside, "b.txt.gz")
            run.artifacts.upload(outside, "elsewhere/c.txt")
            with pytest.raises(ZeroDivisionError), run.artifacts.creating("torn.txt") as path:
                path.write_text("half")
                raise ZeroDivisionError
            for name in ("../run.json", str(outside), ""):
                with pytest.raises(sw.ConfigError, match="inside artifacts/"):
                    run.artifacts.write(name, "")

    toy.train(run_dir, callbacks=[Writes()], sinks=[sink := Files()], run_name="job")
    assert gzip.decompress(sink.files.pop("job/artifacts/b.txt.gz")) == b"copied"
    expected = {"job/artifacts/notes/a.txt": "größe".encode(), "job/elsewhere/c.txt": b"copied"}
    assert sink.files == expected
    assert sorted(each.name for each in (run_dir / "artifacts").iterdir()) == ["b.txt.gz", "notes"]


def test_a_users_own_preemption_saves_closes_and_exits(host, run_dir):
    class Own(Notes):
        needs = ("checkpoints",)

        def on_batch_start(self, run, batch):
            if run.step == 3:
                run.request_preemption("the lease ends")

        def on_preempted(self, run, folder):
            def after_close():
                self.notes.append(toy.manifest(run_dir)["starts"][-1]["status"])

            run.request_exit(7, after_close=after_close)

    class Later(Notes):
        def on_preempted(self, run, folder):
            run.request_exit(8, after_close=lambda: self.notes.append(Path(folder)))

    with pytest.raises(SystemExit, match="7"):
        host.run(Job(), run_dir, callbacks=[own := Own(), later := Later()])
    assert (own.notes, later.notes) == (["preempted"], [run_dir / "checkpoints"])
    assert toy.checkpoints(run_dir) == ["ep0-ba3"]


def test_metrics_can_be_withheld_from_one_sink(run_dir):
    class Withholds(sw.Callback):
        def on_start(self, run):
            run.withhold(["grad/"], run.sinks[0])
            run.withhold("lr", run.sinks[0])

    toy.train(run_dir, callbacks=[Withholds()], sinks=(sinks := [Keep(), Keep()]))
    thinned, whole = ({key for row in each.rows for key in row.metrics} for each in sinks)
    assert whole - thinned == {"grad/norm", "grad/clipped", "lr/group0"}
    assert len(toy.values(run_dir, "grad/norm")) == 6


def test_a_sink_learns_how_the_run_ended_and_hides_its_secrets(run_dir):
    class Own(sw.Sink):
        token: str

        def secret_values(self):
            return [self.token]

        def open(self, run):
            self.run = run

        def close(self):
            endings.append(self.run.status())

    class Tells(sw.Callback):
        def on_step_end(self, run):
            run.report("note", "It was hunter2.")
            run.request_stop()

    endings = []
    toy.train(run_dir, callbacks=[Tells()], sinks=[Own("hunter2")])
    assert endings == ["stopped"]
    assert not [path for path in run_dir.glob("*.json*") if "hunter2" in path.read_text()]


def test_a_snapshot_has_the_state_of_callbacks_that_are_listed_after_rollback(run_dir):
    class Rewound(Counter):
        restore_on_rollback = True

    toy.train(run_dir, 45, callbacks=[sw.Rollback(20), Ask("rollback", 45), rewound := Rewound()])
    assert rewound.state_dict()["steps"] == 20


def test_losses_with_a_graph_in_a_state_end_no_run(run_dir, said):
    class Recent(sw.Callback):
        def __post_init__(self):
            self.losses = collections.deque(maxlen=3)

        def on_loss(self, run, loss):
            self.losses.append(loss)

        def state_dict(self):
            return {"losses": self.losses}

        def load_state_dict(self, state):
            self.losses = state["losses"]

    class Opaque(Recent):
        def state_dict(self):
            return {"losses": types.SimpleNamespace(all=self.losses)}

    callbacks = [recent := Recent(), Opaque(), sw.Rollback(20), Ask("rollback", 45)]
    toy.train(run_dir, 45, callbacks=callbacks)
    assert [each.item() for each in recent.losses] == toy.values(run_dir, "train/loss")[17:20]
    assert recent.losses.maxlen == 3 and len(said("Opaque.state_dict failed")) == 1


def test_a_checkpoint_is_still_there_when_announced_however_fast_it_is_uploaded(
    run_dir, monkeypatch
):
    uploaded = concurrent.futures.Future()
    uploaded.set_result(True)
    monkeypatch.setattr(Outputs, "offer_file", lambda *_: uploaded)
    saver = sw.CheckpointSaver(save_interval=2, num_checkpoints_to_keep=0)
    toy.train(run_dir, 4, callbacks=[saver, committed := Committed()], sinks=[Files()])
    assert [(each.step, damage) for each, damage, _ in committed.notes] == [(2, None), (4, None)]
    assert toy.checkpoints(run_dir) == []


def test_a_preemption_request_saves_in_a_run_with_no_saver(host, run_dir, tmp_path):
    host.run(Job(), run_dir, callbacks=[Ask("preemption", 3)])
    (saved,) = [*run_dir.glob("checkpoints/ep*"), *tmp_path.glob("run-trainer/checkpoint-*")]
    assert saved.name.partition(".")[0] in ("ep0-ba3", "checkpoint-3")


def test_a_preemption_does_not_claim_a_save_that_was_forbidden(run_dir):
    class Forbids(sw.Callback):
        def on_step_end(self, run):
            run.forbid_saves("corrupt")
            run.request_preemption()

    toy.train(run_dir, callbacks=[Forbids(), sw.Preemption(exit_code=None)])
    (incident,) = sw.read_incidents(run_dir)
    assert "Saving is forbidden" in incident["message"] and "is saved" not in incident["message"]
