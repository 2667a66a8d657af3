import pytest
import torch

from tests.checkpoint.test_live_state import train_loop
from tests.support import toy
from tests.support.crashes import crash, last_resume, resume_incidents

pytestmark = pytest.mark.slow


def test_4_bit_layers_and_an_8_bit_optimizer_resume_exactly(run_dir):
    import bitsandbytes as bnb

    def train(folder, crashes_after=None):
        model = toy.Regressor()
        base = bnb.nn.Linear4bit(64, 64, compute_dtype=torch.float32, quant_type="nf4")
        layers = torch.nn.Linear(4, 64), base.requires_grad_(False), torch.nn.Linear(64, 1)
        model.net = torch.nn.Sequential(*layers).to("cpu")
        assert base.weight.dtype == torch.uint8
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = bnb.optim.AdamW8bit(trained, 0.01, min_8bit_size=64)
        return train_loop(folder, model, optimizer, crashes_after)

    crash(train, run_dir, 6)
    assert toy.same_weights(train(run_dir), train(run_dir.with_name("unbroken")))
    assert resume_incidents(run_dir) == []
    assert last_resume(run_dir)["verified_steps"] == 2
