import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import stepwatch as sw
from tests.hosts.ranks.launch import Launch
from tests.monitors.truth import Truth, everything, ours
from tests.support import toy
from tests.support.hosts.job import Job
from tests.support.reads import HostReads


def monitor(**config):
    return sw.TrainingStateMonitor(config)


def keys(run_dir, group):
    row = sw.read_metrics(run_dir)[-1]
    return [key.partition("/")[2] for key in row if key.startswith(f"{group}/")]


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [each.step for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_every_statistic_equals_its_float64_computation(host, run_dir, tmp_path):
    job, truth = Job(steps=3, accumulate=2), Truth()
    model = host.run(job, run_dir, callbacks=[monitor(**everything()), truth]).model

    for row in sw.read_metrics(run_dir):
        expected = truth.local[row["step"]] | truth.shared[row["step"]]
        assert ours(row) == pytest.approx(expected, rel=1e-4)
    assert toy.same_weights(model, host.run(job, tmp_path / "plain").model)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"target": ["*"]}, ["net.0.weight", "net.0.bias", "net.3.weight", "net.3.bias"]),
        ({"target": "bias"}, ["net.0.bias", "net.3.bias"]),
        ({"target": [r"^net\.0\.w", "3.bias"]}, ["net.0.weight", "net.3.bias"]),
        ({"target": [r"^net\.0"], "invert": True}, ["net.3.weight", "net.3.bias"]),
    ],
)
def test_target_chooses_the_parameters_of_all_but_the_devices_norm(run_dir, config, expected):
    model = toy.Regressor()
    optimizer = torch.optim.Adam(model.parameters())
    toy.train(
        run_dir, 1, model=model, optimizer=optimizer, callbacks=[monitor(**everything(**config))]
    )

    (row,) = sw.read_metrics(run_dir)
    for group in ("local_norm", "adam_m_norm", "adam_v_norm", "update_ratio"):
        assert keys(run_dir, group) == expected
    assert row["weight_norm"] == pytest.approx(toy.norm64(map(model.get_parameter, expected)))
    assert row["device_local_norm"] == pytest.approx(row["grad/norm"])


def test_a_target_that_matches_nothing_is_an_error_that_suggests_names(host, run_dir):
    with pytest.raises(sw.ConfigError, match=r"'dwn.weight' matches no parameter.*: down.weight"):
        host.run(Job(), run_dir, callbacks=[monitor(target=["up", "dwn.weight"])])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"local_norm_format": "wandb"}, "config.local_norm_format: should be 'log' or"),
        ({"local_norm_fromat": "log"}, "did you mean 'local_norm_format'"),
        ({"target": ["*.weight"]}, "is not a regular expression"),
        ({"target": []}, "config.target"),
        ({"throughput_baseline": 0}, "config.throughput_baseline"),
        ({"stable_rank_config": {"step_interval": 0}}, "config.stable_rank_config.step_interval"),
    ],
)
def test_a_bad_configuration_names_its_key(config, message):
    with pytest.raises(sw.ConfigError, match=message):
        sw.TrainingStateMonitor(config)


def test_each_format_routes_its_metric(run_dir, capsys):
    config = {
        "local_loss_format": "log",
        "weight_state_format": "tensorboard",
        "device_local_norm_format": ["log", "tensorboard"],
        "local_norm_format": None,
        "throughput_baseline": 1,
    }
    callbacks = [sw.TrainingStateMonitor(config, per_print_times=2)]
    toy.train(run_dir, 5, callbacks=callbacks, sinks=[sw.TensorBoard()], defaults=False)

    both = {"device_local_norm", "throughput_linearity"}
    assert set(re.findall(r"\] (\S+): ", capsys.readouterr().out)) == {"local_loss", *both}
    charted = {
        tag: steps for tag, steps in scalars(run_dir / "tensorboard").items() if "/" not in tag
    }
    assert charted == {tag: [2, 4] for tag in ["weight_norm", *both]}
    assert set(ours(sw.read_metrics(run_dir)[1])) == {
        "local_loss",
        "weight_norm",
        "device_local_norm",
    }


def test_without_a_tensorboard_sink_it_says_so_and_uses_the_log(run_dir, capsys, said):
    toy.train(run_dir, 1, callbacks=[monitor(weight_state_format="tensorboard")])
    assert "weight_norm: " in capsys.readouterr().out
    assert len(said("no TensorBoard sink")) == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "Epoch:[  2/  2], step:[    2/    4]"),
        ({"origin_epochs": 9, "dataset_size": 5}, "Epoch:[  2/  9], step:[    1/    5]"),
        ({"origin_epochs": 9, "initial_step": 10}, "Epoch:[  4/  9], step:[    4/    4]"),
        ({"origin_epochs": 9, "initial_epoch": 3}, "Epoch:[  5/  9], step:[    2/    4]"),
    ],
)
def test_the_log_line(host, run_dir, capsys, arguments, expected):
    callback = sw.TrainingStateMonitor({"local_loss_format": "log"}, 6, **arguments)
    host.run(Job(accumulate=2), run_dir, callbacks=[callback])
    loss = toy.series(run_dir, "train/loss")[6]
    assert f"{expected} local_loss: {loss:.4f}\n" in capsys.readouterr().out


def test_tiny_second_moments_keep_their_digits(run_dir, capsys):
    model = nn.Linear(4, 1, bias=False)
    model.register_forward_hook(lambda _, __, out: 1e-12 * out.sum())
    optimizer, data = torch.optim.Adam(model.parameters()), [(torch.ones(1, 4),)]
    callbacks = [monitor(optimizer_state_format="log")]
    toy.train(run_dir, 1, data=data, model=model, optimizer=optimizer, callbacks=callbacks)
    assert "adam_v_norm/weight: 2.0000e-27" in capsys.readouterr().out


@pytest.mark.parametrize(("size", "expected"), [(None, 8 / 0.5 / 10), (100, 100 / 0.5 / 10)])
def test_linearity_is_samples_per_second_and_device_over_the_baseline(
    run_dir, fake_time, size, expected
):
    model = toy.Regressor()
    model.register_forward_hook(lambda *_: fake_time.sleep(0.25))
    callback = sw.TrainingStateMonitor({"throughput_baseline": 10}, global_batch_size=size)
    toy.train(run_dir, 2, model=model, accumulate=2, callbacks=[callback])
    assert toy.values(run_dir, "throughput_linearity") == pytest.approx([expected] * 2)


def test_what_cannot_be_measured_is_left_out_with_one_warning(run_dir, said):
    callback = monitor(optimizer_state_format="log", max_attention_logit_format="log")
    toy.train(run_dir, 3, callbacks=[callback])
    assert keys(run_dir, "adam_m_norm") == []
    assert len(said("adam_m_norm and adam_v_norm are not logged")) == len(said("no effect")) == 1


def test_print_struct_lists_the_trainable_parameters_and_stops(host, run_dir, capsys):
    model = host.Model()
    model.up.requires_grad_(False)
    host.run(Job(), run_dir, model=model, callbacks=[monitor(print_struct=True)])
    assert "gain\nembed.weight\ndown.weight\ndown.bias\n" in capsys.readouterr().out
    assert toy.manifest(run_dir)["starts"][0]["end_step"] == 0


@pytest.mark.parametrize("iterations", [None, 200])
def test_stable_ranks_of_kernels_experts_and_odd_matrices(run_dir, iterations):
    model = toy.Regressor()
    model.conv = nn.Conv1d(3, 5, 2)
    odd = {"zero": torch.zeros(3, 2), "huge": 1e15 * torch.eye(3), "nan": torch.eye(2) / 0}
    model.odd = nn.ParameterDict({"experts": torch.randn(2, 6, 4), **odd})
    config = {"format": "log", "step_interval": 1, "power_iteration_num": iterations}
    generator = torch.get_rng_state()
    toy.train(run_dir, 1, model=model, callbacks=[monitor(stable_rank_config=config)])

    def expected(matrix):
        squares = np.linalg.svd(matrix.detach().double().numpy(), compute_uv=False) ** 2
        return squares.sum() / squares[0]

    (row,) = sw.read_metrics(run_dir)
    found = {
        name: row[f"weight_stable_rank/{name}"] for name in keys(run_dir, "weight_stable_rank")
    }
    experts = [expected(each) for each in model.odd.experts]
    assert found == pytest.approx(
        {
            "net.0.weight": expected(model.net[0].weight),
            "net.3.weight": 1,
            "conv.weight": expected(model.conv.weight.flatten(1)),
            **{f"odd.experts/expert_{index}": each for index, each in enumerate(experts)},
            **{f"odd.experts/expert_{f.__name__}": f(experts) for f in (max, min, np.mean)},
            "odd.zero": 0,
            "odd.huge": 3,
            "odd.nan": np.nan,
        },
        rel=1e-4,
        nan_ok=True,
    )
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.slow
def test_large_tensors_lose_no_digits(run_dir):
    model = nn.Sequential(nn.Embedding(4096, 4096), nn.Flatten(0))
    model.register_forward_hook(lambda _, __, out: out.sum())
    nn.init.uniform_(model[0].weight, 0.5, 1)
    expected = toy.norm64([model[0].weight])
    callbacks = [monitor(weight_state_format="log"), sw.ActivationMonitor(1)]
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0), [(torch.arange(4096),)]
    toy.train(run_dir, 1, model=model, optimizer=optimizer, data=data, callbacks=callbacks)

    (row,) = sw.read_metrics(run_dir)
    assert [row["weight_norm"], 4096 * row["activation_rms/0"]] == pytest.approx(
        [expected] * 2, 1e-5
    )


def test_a_mindformers_section_loads_and_can_be_switched_off(run_dir, said):
    config = {"monitor_on": False, "target": ["absent"], "dump_path": "./dump", "invert": None}
    config["stable_rank_config"] = {"format": "log", "moe_show_mode": ["all"], "step_interval": 1}
    toy.train(run_dir, 1, callbacks=[monitor(**config)])
    assert (ours(sw.read_metrics(run_dir)[0]), said()) == ({}, [])


def test_it_reads_no_tensor_on_the_host(run_dir):
    def reads(callbacks):
        model = toy.Regressor(depth=20)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        with HostReads() as counter:
            toy.train(run_dir, 10, model=model, optimizer=optimizer, callbacks=callbacks)
        return counter.count

    class LogsOneTensor(sw.Callback):
        def on_step_end(self, run):
            run.log({"one": torch.ones(())})

    assert reads([monitor(**everything())]) == reads([LogsOneTensor()])


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("local"), "tests.monitors.local_norms")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scaler", "bucket views", "own loop", "compiled", "fsdp2"])
def test_local_norms_in_further_set_ups_of_two_ranks(launch, name):
    for rank, expected in enumerate(launch.results(name)):
        rows = sw.read_metrics(launch.folder / name, rank=rank)
        assert [row["device_local_norm"] for row in rows] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_a_step_that_reduces_twice_is_left_out_and_the_next_ones_are_right(launch):
    rows = sw.read_metrics(launch.folder / "reduces twice", rank=1)
    expected = dict(enumerate(launch.results("reduces twice")[1], start=1))
    del expected[1]
    assert {row["step"]: row["device_local_norm"] for row in rows} == pytest.approx(expected, 1e-4)


@pytest.mark.slow
def test_each_rank_has_its_own_tensorboard_run(launch):
    folder = Path(launch.folder, "scaler", "tensorboard")
    assert scalars(folder / "rank1") == {"device_local_norm": [1, 2, 3]}
    assert scalars(folder)["device_local_norm"] == [1, 2, 3]
