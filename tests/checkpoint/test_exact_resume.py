import itertools

import pytest
import torch
from safetensors.torch import load_file

import stepwatch as sw
from stepwatch.hosts.common.export import export
from tests.checkpoint.stop_and_go import cases
from tests.hosts.ranks.launch import Launch
from tests.support import toy
from tests.support.hosts import HOSTS, RESUMING, params
from tests.support.hosts.job import TinyLM

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("host", "ranks"),
    [
        pytest.param(*each.values, ranks, marks=each.marks)
        for each in HOSTS.params + params(*RESUMING)
        for ranks in (1, 2)
        if ranks == 2 or "deepspeed" not in each.values[0]
    ],
)
def test_a_new_process_ends_with_the_bits_of_the_unbroken_run(tmp_path, host, ranks):
    stopped = Launch(tmp_path, "tests.checkpoint.stop_and_go", host, "stop", ranks=ranks)
    runs = {
        name: [f"{name}-{at}" for at in stops] for name, (_, stops) in cases(host, ranks).items()
    }
    expected = {name: stopped.results(f"{name}-unbroken") for name in runs}
    for run in itertools.chain(*runs.values()):
        assert stopped.results(run) == [143] * ranks
        step = int(run.rpartition("-")[2].rstrip("v"))
        assert toy.checkpoints(tmp_path / run) == [f"ep{step // 4}-ba{step}"], run

    resumed = Launch(tmp_path, "tests.checkpoint.stop_and_go", host, "go", ranks=ranks)
    differing = [
        run
        for name in runs
        for run in [f"{name}-unbroken", *runs[name]]
        if resumed.results(run) != expected[name]
    ]
    assert differing == []
    for name in runs:
        unbroken = tmp_path / f"{name}-unbroken"
        assert [(each["step"], each["end_step"]) for each in toy.manifest(unbroken)["starts"]] == [
            (0, 10),
            (10, 10),
        ]
        for run in runs[name]:
            for key in ("train/loss", "grad/norm", "lr/group0", "train/tokens"):
                assert toy.series(tmp_path / run, key) == toy.series(unbroken, key), (run, key)
            elapsed = toy.values(tmp_path / run, "time/elapsed_s")
            assert elapsed == sorted(elapsed)
            assert [each["kind"] for each in sw.read_incidents(tmp_path / run)] == ["preemption"]
    if "fsdp2" in runs:
        assert_exports_whole_weights(tmp_path / "fsdp2-unbroken", expected["fsdp2"])


def assert_exports_whole_weights(run_dir, results):
    export(str(run_dir), run_dir / "out.safetensors")
    model = TinyLM()
    model.load_state_dict(load_file(run_dir / "out.safetensors"))
    first_shards = [each.chunk(2)[0].detach() for each in model.parameters()]
    assert toy.digest(torch.nn.ParameterList(first_shards)) == results[0]["weights"]
