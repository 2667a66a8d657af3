"""The samples that an incident names."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

import stepwatch as sw
from tests.support import toy
from tests.support.faults import incidents, with_nan
from tests.support.hosts import HOSTS
from tests.support.hosts.job import Job


def points(count=1024, **spoiled):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    y = 0.1 * x.sum(1, keepdim=True) + torch.linspace(-0.3, 0.3, count)[torch.randperm(count), None]
    for name, (index, value) in spoiled.items():
        {"x": x, "y": y}[name][index] = value
    return list(zip(x, y, strict=True))


def evidence(run_dir):
    return [each["evidence"] for each in incidents(run_dir) if "cause" in each["evidence"]]


@pytest.mark.parametrize(("accumulate", "workers"), [(1, 0), (2, 1)])
def test_a_shuffled_sample_is_named_by_its_index_and_known_again(
    host, run_dir, accumulate, workers
):
    job = Job(steps=13, shuffle=True, accumulate=accumulate, workers=workers)
    job.train_data = lambda: with_nan(21)
    host.run(job, run_dir)
    first, *later = incidents(run_dir, "nonfinite")
    assert later
    for each in (first, *later):
        named = each["evidence"]["suspect_samples"]
        assert (each["evidence"]["cause"], named[0], len(set(named))) == ("data", 21, 8)
        assert each["message"].endswith("Repair or remove sample 21.")
    assert f"sample 21 was also blamed at step {first['step']}" in later[0]["message"]


def test_the_indices_are_those_of_the_batch_also_after_a_resume(run_dir):
    class Numbered(list):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    for steps in (3, 8):
        torch.manual_seed(0)
        loader = DataLoader(Numbered(points(64)), 8, shuffle=True)
        model, watch = toy.watch(run_dir, callbacks=[sw.CheckpointSaver()])
        with watch:
            for x, y, indices in watch.batches(loader, steps=steps):
                if watch.clock.step == 5:
                    truth, x[2] = indices.tolist(), math.nan
                watch.backward(model(x, y))
                watch.step()
    (found,) = evidence(run_dir)
    assert (found["suspect_samples"][0], sorted(found["suspect_samples"])) == (
        truth[2],
        sorted(truth),
    )


@pytest.mark.parametrize("is_unreduced", [False, True])
def test_a_wrong_label_is_ranked_first_by_its_gradient(run_dir, is_unreduced):
    model = toy.Regressor()
    model.net[-1] = nn.Linear(8, 3)
    if is_unreduced:  # The gradient of the unreduced losses is the same for every row.
        model.forward = lambda x, y: (model.net(x) - y).square().sum(1, keepdim=True).mean()
    data = [(x, y.expand(3)) for x, y in points(y=(805, 40.0))]
    data[805][0].fill_(0.5)
    toy.train(run_dir, 55, model=model, data=DataLoader(data, 16), callbacks=[sw.SpikeGuard()])
    (found,) = evidence(run_dir)
    assert (found["cause"], found["suspect_samples"][0], found["culprits"]) == ("data", 805, 1)
    assert sorted(found["suspect_samples"]) == list(range(800, 816))
    assert found["samples"][0]["gradient"] > 20 > found["samples"][1]["gradient"]


def test_a_stream_gives_the_place_and_no_index(run_dir):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(points(64, x=(37, math.nan)))

    toy.train(run_dir, 7, data=DataLoader(Stream(), 8))
    (found,) = evidence(run_dir)
    assert (found["suspect_samples"], found["samples"][0]["place"]) == ([], 37)
    assert found["advice"] == "Repair or remove the sample at place 37 of epoch 1."


def test_a_sample_of_a_subset_is_also_named_in_the_whole_data_set(run_dir):
    data = Subset(Subset(points(64, x=(37, math.nan)), range(15, 64)), range(5, 49))
    toy.train(run_dir, 4, data=DataLoader(data, 8))
    (found,) = evidence(run_dir)
    assert (found["suspect_samples"][0], found["samples"][0]["base_index"]) == (17, 37)
    assert found["advice"] == "Repair or remove sample 17 of the Subset (37 of its data set)."


def test_a_collator_of_the_users_own_is_not_trusted_to_keep_the_order(run_dir):
    loader = DataLoader(points(64, x=(19, math.nan)), 8, collate_fn=lambda e: default_collate(e))
    toy.train(run_dir, 4, data=loader)
    advice = evidence(run_dir)[0]["advice"]
    assert advice.startswith("Repair or remove sample 19; if it is sound, your code reorders")


def test_a_nan_that_the_loss_masks_and_a_large_input_without_effect_are_not_blamed(run_dir):
    model = toy.Regressor()
    model.forward = lambda x, y, unused: nn.functional.mse_loss(model.net(x), y)
    unused = {801: math.nan, 802: 1e3}
    data = [
        (*each, torch.tensor([unused.get(index, 1.0)]))
        for index, each in enumerate(points(y=(805, 40.0)))
    ]
    toy.train(run_dir, 55, model=model, data=DataLoader(data, 16))
    (found,) = evidence(run_dir)
    assert (found["suspect_samples"][0], found["culprits"]) == (805, 1)


def test_a_spike_in_an_epochs_short_last_batch_is_not_blamed_on_its_sample(run_dir):
    toy.train(run_dir, 53, data=DataLoader(points(801, y=(800, 3.0)), 16))
    (found,) = evidence(run_dir)
    assert "only 1 sample instead of 16" in found["because"]
    assert "drop_last=True" in found["advice"]


def test_rows_that_a_collator_has_dropped_are_not_matched_to_indices(run_dir):
    loader = DataLoader(
        points(64, x=(19, math.nan)), 8, collate_fn=lambda e: default_collate(e[1:])
    )
    toy.train(run_dir, 4, data=loader)
    (found,) = evidence(run_dir)
    assert found["suspect_samples"] == list(range(16, 24))
    assert found["samples"][0]["index"] is None
    assert "one of samples 16, 17, 18 and 5 more" in found["because"]


@pytest.mark.parametrize("shows_text", [True, False])
def test_decoded_text_goes_to_the_run_folder_and_not_to_a_sink(run_dir, shows_text):
    class Listens(sw.Sink):
        def write_incident(self, incident):
            heard.append(incident)

    job, heard = Job(steps=4), []
    job.train_data = lambda: with_nan(2)
    trainer = HOSTS["huggingface"].trainer_for(job, "out")
    trainer.processing_class = SimpleNamespace(decode=lambda ids: "-".join(map(str, ids)))
    guard = sw.NonFiniteGuard(show_text=shows_text)
    sw.attach(trainer, run_dir=run_dir, callbacks=[guard], sinks=[Listens()])
    trainer.train()
    text = "-".join(map(str, with_nan(2)[2]["input_ids"][:3].tolist()))
    assert evidence(run_dir)[0].get("sample_text", [None])[0] == (text if shows_text else None)
    assert len(heard) == 1
    assert text not in str(heard)


@pytest.mark.parametrize("keeps", [True, False])
def test_a_kept_batch_gives_the_same_spike_again(run_dir, keeps):
    model, data = toy.Regressor(), DataLoader(points(y=(805, 40.0)), 16)
    toy.train(run_dir, 51, model=model, data=data, callbacks=[sw.SpikeGuard(keep_batch=keeps)])
    files = evidence(run_dir)[0].get("batches", [])
    assert files == list(map(str, run_dir.rglob("*.pt")))
    assert len(files) == keeps
    for path in files:
        (batch,) = torch.load(path)
        assert model(*batch).item() == pytest.approx(toy.series(run_dir, "train/loss")[51])


def test_a_batch_is_kept_as_it_was_before_the_loop_edited_it(run_dir):
    model, watch = toy.watch(run_dir, callbacks=[sw.NonFiniteGuard(keep_batch=True)])
    data = points(8, y=(0, math.nan))
    with watch:
        for x, y in watch.batches(DataLoader(data, 8)):
            watch.backward(model(x.sub_(128), y))
            watch.step()
    ((x, _),) = torch.load(evidence(run_dir)[0]["batches"][0])
    assert torch.equal(x, default_collate(data)[0])
