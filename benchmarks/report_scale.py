"""Time, memory and file size of `stepwatch report` on long runs, beside parsing their rows.

The runs are made up: each row has the keys that the default callbacks log, with noise and spikes.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PARSE = "import json, sys\nfor line in open(sys.argv[1], 'rb'): json.loads(line)"
KEYS = [
    *(f"speed/{each}" for each in ("samples_per_s", "tokens_per_s", "padded_tokens_per_s", "mfu")),
    *("grad/norm_after_clip", "grad/clipped", "time/train_s", "time/elapsed_s", "time/eta_s"),
    *("train/samples", "train/tokens", "memory/rss_bytes"),
]
MOST_MB, MOST_GROWTH = 15, 1.2


def write_run(folder, steps, layers):
    noise, begun = random.Random(0), time.time() - steps
    start = {"time": begun, "step": 0, "status": "finished", "end_time": begun + steps}
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "starts": [start]}))
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            spike = 5 if noise.random() < 1e-4 else 1
            row = {"step": step, "time": begun + step - 1, "guard/skipped": 0.0}
            row["train/loss"] = spike * (2 + 8 / step**0.3) * noise.gauss(1, 0.03)
            row["grad/norm"] = spike * noise.lognormvariate(0, 0.1)
            row["lr/group0"] = 3e-4 * (1 + math.cos(math.pi * step / steps))
            row["speed/step_s"] = noise.uniform(0.9, 1)
            row["speed/data_wait_s"] = row["stepwatch/overhead_s"] = noise.random() / 1000
            row |= {key: noise.random() for key in KEYS}
            if step % 100 == 0:
                row |= {f"grad_norm/blocks.{each}.weight": noise.random() for each in range(layers)}
            file.write(json.dumps(row) + "\n")


def measure(*arguments):
    """Seconds and peak resident megabytes of a Python process."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--layers", type=int, default=147, help="logged on every 100th step")
    args = parser.parse_args()
    print("| Steps | Rows | Report | Ratio to parsing the rows | Peak memory | File | Status |")
    print("|---" * 7 + "|")
    peaks, sizes = [], []
    for steps in args.steps:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            write_run(folder, steps, args.layers)
            rows = folder / "metrics.jsonl"
            parsing_s, _ = measure("-c", PARSE, rows)
            seconds, peak = measure("-m", "stepwatch", "report", folder)
            status_s, _ = measure("-m", "stepwatch", "status", folder)
            peaks.append(peak)
            sizes.append((folder / "report.html").stat().st_size / 1e6)
            print(
                f"| {steps:,} | {rows.stat().st_size / 1e6:.0f} MB | {seconds:.1f} s "
                f"| {seconds / parsing_s:.1f} | {peak:.0f} MB | {sizes[-1]:.1f} MB "
                f"| {status_s:.1f} s |"
            )
    return max(sizes) > MOST_MB or peaks[-1] > MOST_GROWTH * peaks[0]


if __name__ == "__main__":
    sys.exit(main())
