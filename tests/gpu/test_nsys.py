"""Against the real nsys, which traces NVTX without a GPU."""

import csv
import gzip
import json
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

import stepwatch as sw
from stepwatch.gpu.nsys import command
from tests.gpu.helpers import artifacts
from tests.support import toy
from tests.support.hosts import HOSTS
from tests.support.processes import python, torchrun, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.external,
    pytest.mark.skipif(not shutil.which("nsys"), reason="`make nsys` installs it"),
]


def nsys(*arguments):
    return subprocess.run(["nsys", *arguments], capture_output=True, text=True, check=True).stdout


def ranges(report):
    data, copy = report.read_bytes(), Path(report.name.removesuffix(".gz"))
    copy.write_bytes(gzip.decompress(data) if report.suffix == ".gz" else data)
    table = nsys("stats", "-q", "-r", "nvtx_sum", "-f", "csv", copy).strip().splitlines()
    return {row["Range"]: int(row["Instances"]) for row in csv.DictReader(table)}


def steps_in(report):
    return sorted(int(name.split()[1]) for name in ranges(report) if ":step " in name)


def starts():
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]


@pytest.mark.parametrize("name", HOSTS.params)
def test_each_report_has_exactly_its_steps_even_after_a_crash(name, run_dir):
    done = python("-B", "-m", "tests.gpu.traced", name, run_dir, "crash", check=False)
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr
    first, second = starts()
    assert first == second == [first[0], 1, "tests.gpu.traced"]
    assert len(toy.manifest(run_dir)["starts"]) == 1

    names = ["rank0-step3-4.nsys-rep.gz", "rank0-step7.nsys-rep.gz"]
    assert artifacts(run_dir) == [f"nsys/{each}" for each in names]
    assert sorted(path.name for path in Path("copies").iterdir()) == names
    found = ranges(run_dir / "artifacts/nsys" / names[0])
    assert [each for each in sorted(found) if "step" in each] == ["train:step 3", "train:step 4"]
    expected = {"train:forward": 4, "train:backward": 4, "train:optimizer": 2}
    expected |= {
        "validation:validation": 1,
        "validation:forward": 8 if name != "huggingface" else 4,
    }
    assert found.items() >= expected.items()
    assert found["train:data"] >= 3 and found["checkpoint:checkpoint"] >= 1

    nsys("export", "-t", "sqlite", "-o", "crash.sqlite", _unpacked(Path("copies", names[1])))
    query = "SELECT value FROM NVTX_EVENTS JOIN StringIds ON textId = id"
    assert ("exception ZeroDivisionError",) in sqlite3.connect("crash.sqlite").execute(query)
    wait_until(lambda: f"stepwatch-{first[0]}" not in nsys("sessions", "list"))


def _unpacked(report):
    report.with_suffix("").write_bytes(gzip.decompress(report.read_bytes()))
    return report.with_suffix("")


def test_a_preemption_under_nsys_saves_exits_and_keeps_the_report(run_dir):
    done = python("-m", "tests.gpu.traced", "loop", run_dir, "preempted", check=False)
    assert done.returncode == 143
    assert "ep1-ba4" in toy.checkpoints(run_dir)
    assert steps_in(run_dir / "artifacts/nsys/rank0-step3-4.nsys-rep.gz") == [3, 4]


def test_only_the_chosen_rank_is_captured(run_dir):
    torchrun("-m", "tests.gpu.traced", "loop", run_dir, "ranks")
    assert artifacts(run_dir) == ["nsys/rank1-step3-4.nsys-rep"]
    assert steps_in(run_dir / "artifacts/nsys/rank1-step3-4.nsys-rep") == [3, 4]
    assert len(starts()) == 4


def test_lightning_still_watches_the_ranks_that_it_launched(run_dir):
    done = python("-m", "tests.gpu.traced", "lightning", run_dir, "launches", check=False)
    assert done.returncode == -signal.SIGKILL
    assert "terminated with code 3" in done.stderr
    assert steps_in(run_dir / "artifacts/nsys/rank0-step2-3.nsys-rep.gz") == [2, 3]


def test_keywords_become_the_flags_of_the_right_command():
    flags = command.flags({"cuda_memory_usage": True, "trace": ["nvtx", "osrt"], "stats": False})
    assert flags == {
        "launch": ["--trace=nvtx,osrt", "--cuda-memory-usage=true"],
        "start": ["--sample=none", "--cpuctxsw=none", "--stats=false"],
    }
    with pytest.raises(sw.ConfigError, match="did you mean 'cuda-memory-usage'"):
        command.flags({"cuda_memory_usag": True})
    with pytest.raises(sw.ConfigError, match="did you mean 'schedule'"):
        sw.Nsys(schedul=3)
