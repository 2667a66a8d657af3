"""Which checkpoints are found from outside a run."""

import math

from safetensors.torch import load_file
from typer.testing import CliRunner

import stepwatch as sw
from stepwatch.checkpoint.inspection import verify
from stepwatch.cli import app
from stepwatch.verdict.glance import Glance
from tests.support import toy
from tests.support.callbacks import Ask
from tests.support.faults import BadWeights


def weights_and_a_requested_save(run_dir, **options):
    """Weights at steps 2 and 4, and the whole state at step 3 and at the end."""
    saver = sw.CheckpointSaver(weights_only=True, save_interval=2, filename="{batch}")
    toy.train(run_dir, 4, callbacks=[saver, Ask("save", 3), sw.Preemption()], **options)


def test_weights_that_are_not_finite_are_never_the_latest(run_dir):
    saver = sw.CheckpointSaver(save_interval=1, filename="{batch}")
    toy.train(run_dir, 4, callbacks=[saver, BadWeights([3], math.nan)])
    assert toy.checkpoints(run_dir) == ["1", "2", "3", "4"]
    assert sw.latest_checkpoint(run_dir) == run_dir / "checkpoints" / "2"
    CliRunner().invoke(app, ["export", str(run_dir), "weights.safetensors"])
    assert all(each.isfinite().all() for each in load_file("weights.safetensors").values())


def test_full_saves_beside_those_of_the_weights_are_found(run_dir):
    weights_and_a_requested_save(run_dir)
    latest = sw.latest_checkpoint(run_dir)
    assert latest.parent == run_dir / "resumable"
    found = {entry.name: entry.manifest for entry, _, _ in verify(str(run_dir))}
    assert {"2", "4", latest.name} <= found.keys()
    assert Glance(run_dir).checkpoint_step() == found[latest.name].step


def test_starting_afresh_moves_both_kinds_aside(run_dir):
    for _ in range(2):
        weights_and_a_requested_save(run_dir, resume=False)
    for kind in ("checkpoints", "resumable"):
        earlier, now = (
            sorted(each.name for each in (folder / kind).glob("[!.]*"))
            for folder in (run_dir / "earlier" / "001", run_dir)
        )
        assert earlier == now != []
