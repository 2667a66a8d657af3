import pytest
import torch
import torchao.quantization  # noqa: F401  # It lets torch.load read its tensors.

import stepwatch as sw
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.hosts import HOSTS
from tests.support.hosts.job import TinyLM, dataset

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("compression"), "tests.compression.two_ranks")


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
@pytest.mark.parametrize("host", HOSTS.params)
def test_masks_agree_and_a_resume_is_exact(launch, host, parallel):
    name = f"{host}-{parallel}"
    first, second = launch.results(name)
    assert first == second
    rising = [int(344 * 0.75 * (1 - (1 - step / 4) ** 3)) for step in range(3)]
    assert [count for count, _ in first["masks"]] == rising + [258] * 5
    assert [each["weights"] for each in launch.results(f"{name}-resumed")] == [first["weights"]] * 2
    assert toy.series(launch.folder / name, "compression/sparsity")[4] == pytest.approx(0.75)

    model = TinyLM()
    model.load_state_dict(
        torch.load(launch.folder / name / "artifacts/quantized_model.pt"), assign=True
    )
    batch = torch.utils.data.default_collate(dataset())
    scored = toy.series(launch.folder / name, "eval/loss")[8]
    assert model.up.weight.qdata.shape == (16, 8)
    assert model(**batch)["loss"].item() == pytest.approx(scored, rel=0.1)


def test_a_rollback_of_sharded_masks(launch):
    first, second = launch.results("rolled_back")
    assert first == second and [count for count, _ in first["masks"]][-3:] == [258] * 3
    assert "rollback" in [each["kind"] for each in sw.read_incidents(launch.folder / "rolled_back")]


def test_another_ranks_idle_weights_are_not_taken_for_pruned(launch):
    before, after = launch.results("idle")[0]
    assert before > after == 32
