"""Evaluations and the end of a run may use other weights than those that train."""

import pytest
import torch
from safetensors.torch import load_file

import stepwatch as sw
from stepwatch.hosts.common.export import export
from tests.support import toy
from tests.support.crashes import crash, resume_incidents, saving


def exported(source):
    export(str(source), out := source.parent / "out.safetensors")
    model = toy.Regressor()
    model.load_state_dict(load_file(out))
    out.unlink()
    return model


def test_the_best_checkpoint_has_the_weights_that_a_schedule_free_optimizer_scored(run_dir):
    from schedulefree import AdamWScheduleFree

    (held_out,) = toy.batches(1, 64, seed=2)

    def train(folder, crashes_after=None):
        model = toy.Regressor()
        optimizer = AdamWScheduleFree(model.parameters(), lr=0.3)
        optimizer.train()
        callbacks = saving(4, crashes_after, monitor="eval/loss")
        with toy.watch(folder, model, optimizer, callbacks=callbacks)[1] as watch:
            for batch in watch.batches(toy.batches(4), steps=12):
                watch.backward(model(*batch))
                watch.step()
                if watch.clock.step % 4 == 0:
                    with watch.evaluating(), torch.no_grad():
                        optimizer.eval()
                        watch.log({"loss": model(*held_out)})
                        optimizer.train()
        return model

    crash(train, run_dir, 10)
    assert toy.same_weights(train(run_dir), train(run_dir.with_name("unbroken")))
    assert resume_incidents(run_dir) == []
    for step, score in toy.series(run_dir, "eval/loss").items():
        model = exported(run_dir / f"checkpoints/ep{step // 4}-ba{step}")
        assert model(*held_out).item() == pytest.approx(score, rel=1e-6)


def test_damaged_scored_weights_are_refused(run_dir):
    from stepwatch.backends.torch.state.other_weights import copy_weights

    toy.train(run_dir, 1, callbacks=saving(1))
    path = run_dir / "checkpoints/ep0-ba1/scored-weights.pt"
    copy_weights(toy.Regressor(), print)(path)
    stored = torch.load(path)
    stored["tensors"]["net.0.bias"][0] += 1
    torch.save(stored, path)
    with pytest.raises(sw.CheckpointError, match="wrong checksum"):
        exported(path.parent)
