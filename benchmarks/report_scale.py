"""The report on long runs: its time, memory and size, and the time to refresh its served page.

The runs are made up: each row has the default callbacks' keys and more, with noise and spikes.
"""

import argparse
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
from pydantic_core import to_json

PARSE = "import sys, pydantic_core as p\nfor line in open(sys.argv[1], 'rb'): p.from_json(line)"
MOST_MB, MOST_GROWTH, MOST_TIMES_SLOWER = 15, 1.2, 2
REFRESHES, NEW_ROWS = 40, 10


def rows(steps, metrics):
    noise, begun = np.random.default_rng(0), time.time() - steps
    keys = [f"group{each % 8}/metric{each}" for each in range(metrics - 7)]
    for step in itertools.count(1):
        chance, a, b, c, *others = noise.random(len(keys) + 4).tolist()
        spike = 5 if chance < 1e-4 else 1
        row = {"step": step, "time": begun + step - 1, "guard/skipped": 0.0}
        row["train/loss"] = spike * (2 + 8 / step**0.3) * (0.95 + a / 10)
        row["grad/norm"] = spike * (0.9 + b / 5)
        row["lr/group0"] = 3e-4 * (1 + math.cos(math.pi * step / steps))
        row["speed/step_s"] = 0.9 + c / 10
        row["speed/data_wait_s"] = row["stepwatch/overhead_s"] = c / 1000
        yield to_json(row | dict(zip(keys, others, strict=True))) + b"\n"


def append(folder, lines, count):
    with (folder / "metrics.jsonl").open("ab") as file:
        file.writelines(itertools.islice(lines, count))


def measure(*arguments):
    """Seconds and peak resident megabytes of a Python process."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def timed(address):
    started = time.perf_counter()
    with urlopen(address) as response:
        answer = json.load(response)
    return time.perf_counter() - started, answer


@contextmanager
def served(folder):
    """Yield the request of a page that shows the main curves and 12 others, once all is read."""
    command = [sys.executable, "-m", "stepwatch", "serve", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http\S+", server.stdout.readline())[0]
            address += f"report.json?run={folder.name}"
            while (answer := timed(address)[1])["is_reading"]:
                pass
            charts = "".join(f"&chart={each['id']}" for each in answer["charts"][:15])
            yield address + charts, psutil.Process(server.pid)
        finally:
            server.kill()


def files(runs):
    print("| Steps | Rows | Report | Ratio to parsing | Peak memory | File | Status |")
    print("|---" * 7 + "|")
    peaks, sizes = [], []
    for steps, folder, _ in runs:
        parsing_s, _ = measure("-c", PARSE, folder / "metrics.jsonl")
        seconds, peak = measure("-m", "stepwatch", "report", folder)
        status_s, _ = measure("-m", "stepwatch", "status", folder)
        peaks.append(peak)
        sizes.append((folder / "report.html").stat().st_size / 1e6)
        print(
            f"| {steps:,} | {(folder / 'metrics.jsonl').stat().st_size / 1e6:,.0f} MB "
            f"| {seconds:.1f} s | {seconds / parsing_s:.1f} | {peak:.0f} MB | {sizes[-1]:.1f} MB "
            f"| {status_s:.1f} s |",
            flush=True,
        )
    return max(sizes) <= MOST_MB and peaks[-1] <= MOST_GROWTH * peaks[0]


def refreshes(runs):
    """The servers take turns. Each refresh finds new rows."""
    print("\n| Steps | Refresh | Ratio | Refresh, zoomed in | Ratio | The zoom itself | Memory |")
    print("|---" * 7 + "|")
    with ExitStack() as stack:
        servers = [stack.enter_context(served(folder)) for _, folder, _ in runs]
        zooms = [f"&from={steps - 2000}&to={steps + 2000}" for steps, _, _ in runs]
        zooms_s = [timed(a + zoom)[0] for (a, _), zoom in zip(servers, zooms, strict=True)]
        seconds = [([], []) for _ in runs]
        for _, index, is_zoomed in itertools.product(range(REFRESHES), range(len(runs)), (0, 1)):
            append(*runs[index][1:], NEW_ROWS)
            address = servers[index][0] + zooms[index] * is_zoomed
            seconds[index][is_zoomed].append(timed(address)[0])
        memories = [process.memory_info().rss / 1e6 for _, process in servers]
    means = np.array([list(map(statistics.fmean, each)) for each in seconds])
    ratios = means / means[0]
    for index, (steps, _, _) in enumerate(runs):
        cells = (
            f"{1000 * s:.0f} ms | {r:.2f}" for s, r in zip(means[index], ratios[index], strict=True)
        )
        print(
            f"| {steps:,} | {' | '.join(cells)} | {1000 * zooms_s[index]:.0f} ms "
            f"| {memories[index]:.0f} MB |"
        )
    return ratios.max() <= MOST_TIMES_SLOWER and memories[-1] <= MOST_GROWTH * memories[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 1_000_000])
    parser.add_argument("--metrics", type=int, default=200, help="logged on every step")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = [(n, Path(scratch, f"run{n}"), rows(n, args.metrics)) for n in args.steps]
        for steps, folder, lines in runs:
            folder.mkdir()
            start = {"time": time.time() - steps - 1, "step": 0, "status": "running"}
            (folder / "run.json").write_text(json.dumps({"format_version": 1, "starts": [start]}))
            append(folder, lines, steps)
        return not all([files(runs), refreshes(runs)])


if __name__ == "__main__":
    sys.exit(main())
