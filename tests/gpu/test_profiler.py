import gzip
import json

import pytest

import stepwatch as sw
from tests.gpu.helpers import At, Files, artifacts
from tests.support import toy
from tests.support.hosts.job import Job


def calls(run_dir, name, operator):
    trace = json.loads(gzip.decompress((run_dir / "artifacts/profiler" / name).read_bytes()))
    return sum(event.get("name") == operator for event in trace["traceEvents"])


def test_each_window_has_a_trace_of_exactly_its_steps_and_a_table(host, run_dir):
    sink, profiler = Files(), sw.Profiler(sw.Fixed(2, 3) | 7)
    host.run(Job(steps=8, accumulate=2), run_dir, callbacks=[profiler], sinks=[sink])

    names = [f"rank0-step{n}.{kind}" for n in ("3-5", "7") for kind in ("trace.json.gz", "txt")]
    assert artifacts(run_dir) == [f"profiler/{name}" for name in names]
    assert [name.rpartition("/")[2] for name in sink.sizes] == names
    assert [calls(run_dir, name, "aten::embedding") for name in names[::2]] == [6, 2]
    assert "aten::addmm" in (run_dir / "artifacts/profiler" / names[1]).read_text()


def test_a_loop_of_your_own_and_a_test_stage_are_traced(run_dir):
    model, watch = toy.watch(run_dir, callbacks=[sw.Profiler(sw.Fixed(1, 2))])
    with watch:
        for batch in toy.batches(5):
            watch.backward(model(*batch))
            watch.step()
        with watch.evaluating("test"):
            for batch in watch.batches(toy.batches(5)):
                model(*batch)
    for name in ("rank0-step2-3", "rank0-test-batch2-3"):
        assert calls(run_dir, f"{name}.trace.json.gz", "aten::mse_loss") == 2


@pytest.mark.slow
def test_a_long_window_is_cut_up_and_a_crash_keeps_its_trace(run_dir):
    with pytest.raises(ZeroDivisionError):
        toy.train(run_dir, 60, callbacks=[sw.Profiler(1), At(53, lambda _: 1 / 0)])
    assert artifacts(run_dir)[1::2] == [
        "profiler/rank0-step1-50.txt",
        "profiler/rank0-step51-53.txt",
    ]


def test_a_step_that_never_comes_leaves_no_trace(run_dir):
    toy.train(run_dir, epochs=1, data=toy.batches(3), callbacks=[sw.Profiler(4)])
    assert artifacts(run_dir) == []


def test_files_of_other_ranks_reach_the_sinks_at_the_end_and_old_ones_do_not(run_dir):
    def leave(name):
        def write(run):
            (run.folder / "artifacts").mkdir(exist_ok=True)
            (run.folder / "artifacts" / name).write_text("x")

        return write

    state, sink = toy.train(run_dir, 1, callbacks=[At(1, leave("old"))]).state_dict(), Files()
    toy.train(run_dir, 2, callbacks=[At(2, leave("new"))], state=state, sinks=[sink], run_name="r")
    assert sink.sizes == {"r/artifacts/new": 1}
