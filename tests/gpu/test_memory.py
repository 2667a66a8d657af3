import contextlib
import pickle
from xml.etree import ElementTree

import pytest
import torch
from torch.cuda import _memory_viz

import stepwatch as sw
from stepwatch.gpu.memory import analysis
from tests.gpu.conftest import MIB, snapshot
from tests.gpu.helpers import At, Files, artifacts
from tests.support import toy
from tests.support.faults import incidents, outline
from tests.support.hosts.job import Job

SVG = "{http://www.w3.org/2000/svg}"


def test_an_oom_leaves_a_snapshot_a_drawing_and_an_incident(host, run_dir, cuda):
    sink, callbacks = Files(), [sw.MemoryObserver(), At(3, lambda _: cuda.run_out())]
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        host.run(Job(), run_dir, callbacks=callbacks, sinks=[sink], run_name="r")

    assert outline(run_dir) == [(3, "oom", "raise"), (3, "crash", "raise")]
    incident = incidents(run_dir)[0]
    assert [(each["site"], each["bytes"] / MIB) for each in incident["evidence"]["sites"]] == [
        ("attend (model.py:40)", 800),
        ("a<b&c (model.py:7)", 100),
        (analysis.NO_STACK, 50),
    ]
    assert "800.0 MiB at attend (model.py:40)" in incident["message"]
    assert "expandable_segments" in incident["message"]
    files = ["memory/rank0-oom-step3.pickle", "memory/rank0-oom-step3.svg"]
    assert artifacts(run_dir) == files
    assert list(sink.sizes) == [f"r/artifacts/{name}" for name in files]
    kept = pickle.loads((run_dir / "artifacts" / files[0]).read_bytes())
    assert "total_allocated: 850.0MiB" in _memory_viz.segsum(kept)
    assert cuda.history == [("all", "all", "python", 100_000), (None, "all", "all", 2**63 - 1)]


def test_the_drawing_has_the_sizes_that_torch_finds(run_dir, cuda):
    toy.train(run_dir, 2, callbacks=[sw.MemoryObserver(schedule=2)])
    assert artifacts(run_dir) == ["memory/rank0-step2.svg"]
    drawing = ElementTree.parse(run_dir / "artifacts/memory/rank0-step2.svg")
    widths = {
        box.find(f"{SVG}title").text.rpartition(": ")[0]: float(box.find(f"{SVG}rect").get("width"))
        for box in drawing.iter(f"{SVG}g")
    }
    folded = _memory_viz.memory(snapshot(), format_flamegraph=str).splitlines()
    for ours, theirs in [("attend (model.py:40)", "attend"), ("free", "inactive"), ("cuda:0", "")]:
        size = sum(int(line.split()[-1]) for line in folded if theirs in line)
        assert widths[ours] / widths["cuda:0"] == pytest.approx(size / (1250 * MIB), abs=1e-3)
    assert "a<b&c (model.py:7)" in widths


def test_options_reach_torch_and_a_reset_starts_the_history_anew(run_dir, cuda):
    observer = sw.MemoryObserver(False, True, True, schedule=2, max_entries=5, stacks="all")
    toy.train(run_dir, 3, callbacks=[observer])
    assert artifacts(run_dir) == ["memory/rank0-step2.pickle"]
    assert [each[0] and each[2:] for each in cuda.history] == [("all", 5), None] * 2
    assert toy.manifest(run_dir)["config"]["callbacks"][-1]["memory_observer"]["history"] == {
        "max_entries": 5,
        "stacks": "all",
    }


def test_a_misspelt_argument_is_refused():
    with pytest.raises(sw.ConfigError, match="did you mean 'snapshot_pickle'"):
        sw.MemoryObserver(snapshot_pickel=True)


def test_survived_ooms_are_told_apart_and_many_runs_share_one_observer(run_dir, cuda):
    def survive(run):
        with contextlib.suppress(torch.OutOfMemoryError):
            cuda.run_out()

    for _ in range(2):
        toy.train(run_dir, callbacks=[sw.MemoryObserver(), *(At(n, survive) for n in range(2, 7))])
    assert outline(run_dir) == [(step, "oom", "continue") for step in (2, 3, 4)]
    assert len(cuda.observers) == 1


def test_the_original_error_survives_a_folder_that_cannot_be_written(run_dir, cuda):
    def run_out(run):
        (run.folder / "artifacts").write_text("in the way")
        cuda.run_out()

    with pytest.raises(torch.OutOfMemoryError):
        toy.train(run_dir, callbacks=[sw.MemoryObserver(), At(2, run_out)])
    assert "could not be written" in incidents(run_dir, "oom")[0]["message"]


def test_other_errors_and_the_users_own_history_are_left_alone(run_dir, cuda):
    torch.cuda.memory._record_memory_history()
    with pytest.raises(ZeroDivisionError):
        toy.train(run_dir, callbacks=[sw.MemoryObserver(), At(2, lambda _: 1 / 0)])
    assert artifacts(run_dir) == incidents(run_dir, "oom") == []
    assert torch._C._cuda_isHistoryEnabled()


def test_the_oom_path_uses_no_collective(run_dir, cuda):
    def run_out(run):
        run.host.ranks.world_size, run.host.ranks.sum = 2, lambda *_: collectives.append(1)
        cuda.run_out()

    collectives = []
    with pytest.raises(torch.OutOfMemoryError):
        toy.train(run_dir, callbacks=[sw.MemoryObserver(), At(2, run_out)])
    assert len(incidents(run_dir, "oom")) == 1
    assert collectives == []
