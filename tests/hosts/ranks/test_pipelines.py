import pytest
import torch
from torch import nn

import stepwatch as sw
from stepwatch.config.registry import CALLBACKS
from tests.hosts.ranks.launch import Launch
from tests.hosts.ranks.pipelines import CLIP, stage_of
from tests.support import table, toy
from tests.support.faults import outline
from tests.support.hosts.reference import assert_rows

pytestmark = pytest.mark.slow

MODULE = "tests.hosts.ranks.pipelines"
ways = pytest.mark.parametrize("way", ["watch", "observe"])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("pipeline"), MODULE)


def rows_of_one_process(clip=None):
    model = nn.ModuleDict({f"stage{index}": stage_of(index) for index in (0, 1)}).double()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step, (x, y) in enumerate(toy.batches(8), 1):
        loss = nn.functional.mse_loss(model.stage1(model.stage0(x.double())), y.double())
        loss.backward()
        norm = toy.norm64(each.grad for each in model.parameters())
        row = {"train/loss": loss.item(), "grad/norm": norm, "train/samples": 4 * step}
        row |= {"lr/group0": 0.01, "grad/clipped": float(norm > (clip or norm))}
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        else:
            row |= {f"grad_norm/{k}": toy.norm64([p.grad]) for k, p in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad()
        yield row


@ways
def test_a_pipeline_has_the_numbers_of_one_process_and_the_same_weights(launch, way):
    assert launch.results(f"harmless-{way}") == [True, True]
    assert_rows(launch.folder / f"harmless-{way}", list(rows_of_one_process()))
    assert sw.read_incidents(launch.folder / f"harmless-{way}") == []


def test_it_is_clipped_by_the_norm_of_all_stages(launch):
    assert_rows(launch.folder / "clipped", list(rows_of_one_process(CLIP)))
    assert set(toy.values(launch.folder / "clipped", "grad/clipped")) == {0, 1}


@ways
def test_all_stages_skip_a_nan(launch, way):
    assert launch.results(f"nan-{way}") == [True, True]
    assert outline(launch.folder / f"nan-{way}") == [(3, "nonfinite", "skip")]


def test_each_stage_resumes_its_own_state(launch):
    assert launch.results("resumed") == [True, True]
    assert [each["step"] for each in toy.manifest(launch.folder / "resumed")["starts"]] == [0, 5]
    assert sw.read_incidents(launch.folder / "resumed") == []


def test_all_stages_roll_back(launch):
    assert outline(launch.folder / "rolled_back")[-1][1] == "rollback"
    losses = toy.values(launch.folder / "rolled_back", "train/loss")
    assert losses[-1] < 2 * losses[0] < max(losses)


def test_the_table_says_what_runs_in_a_pipeline(launch):
    expected = {key: 0 for key in CALLBACKS.built_in if table.is_supported(key, "pipeline")}
    assert launch.results("supported") == [expected] * 2


@pytest.mark.parametrize("kind", ["list", "Stream"])
@pytest.mark.parametrize(("accumulate", "steps"), [(1, 10), (2, 6)])
def test_uneven_loaders_end_each_epoch_together_and_say_so(launch, kind, accumulate, steps):
    first, second = launch.results(f"{kind}-{accumulate}")
    assert (first, first[:2]) == (second, [steps, 2])
    (incident,) = sw.read_incidents(launch.folder / f"{kind}-{accumulate}")
    assert "rank 0 ran out of batches" in incident["message"]


def test_an_evaluation_on_one_rank_is_named_as_the_cause(tmp_path):
    with pytest.raises(AssertionError, match=r"rank 0 entered evaluating.* but rank 1 went on"):
        Launch(tmp_path, MODULE, "alone")


def test_a_loop_inside_join_trains_on_unwatched_and_is_not_called_healthy(launch):
    first, second = launch.results("joined")
    assert first == second != toy.digest(toy.Regressor())
    assert "inside join() is not watched" in (launch.folder / "rank0.log").read_text()
    assert sw.read_status(launch.folder / "joined")["health"] == "attention"
