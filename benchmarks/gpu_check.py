"""Runs the `gpu` tests and a short benchmark, and writes one file of results.

It needs pytest and stepwatch's dependencies, and no network.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

import stepwatch as sw
from stepwatch.demo.model import VOCABULARY, ByteTransformer
from stepwatch.utils.imports import versions
from tests.support import waits

ROOT = Path(__file__).parents[1]
TESTS = ["tests/gpu/test_on_a_gpu.py", "tests/gpu/test_on_each_device.py"]
# Layers, width, batch size, context and the steps of one timed block.
MODELS = {"launch-bound": (12, 128, 4, 32, 32), "compute-bound": (12, 1024, 32, 512, 8)}
TINY = (1, 16, 2, 8, 2)
WARM_UP, BLOCKS = 70, 8


def steps(device, size, *, fused, is_watched):
    """Yield after each step."""
    layers, width, batch_size, context, _ = size
    torch.manual_seed(0)
    model = ByteTransformer(layers=layers, width=width, context=context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused or None)
    text = torch.randint(VOCABULARY, (1000, batch_size, context + 1), device=device)
    batches = [(each[:, :-1], each[:, 1:]) for each in text]
    forward = torch.autocast(device, torch.bfloat16, enabled=device == "cuda")(model.__call__)
    if not is_watched:
        for batch in batches:
            forward(*batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield
    options = {"clip_norm": 1.0, "objective": "supervised", "sinks": []}
    with (
        tempfile.TemporaryDirectory() as folder,
        sw.Watch(model, optimizer, run_dir=folder, **options) as watch,
    ):
        for batch in watch.batches(batches):
            watch.backward(forward(*batch))
            watch.step()
            yield


def seconds(loop, count, device):
    """The device is awaited only at the end, since running ahead is what is measured."""
    started = time.perf_counter()
    for _ in range(count):
        next(loop)
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / count


def warm_up(loop, device):
    """Return the most memory that this took, on top of what other loops hold."""
    if device != "cuda":
        seconds(loop, WARM_UP, device)
        return None
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    seconds(loop, WARM_UP, device)
    return torch.cuda.max_memory_allocated() - before


def compare(device, size, fused):
    bare, watched = (steps(device, size, fused=fused, is_watched=each) for each in (False, True))
    peaks = [warm_up(each, device) for each in (bare, watched)]
    with waits.counted() as counter:
        seconds(watched, 16, device)  # In the first six, it would misjudge earlier copies.
    own = sum(now == then > counter.step - 10 for now, then in counter.seen)
    times = [[seconds(each, size[-1], device) for each in (bare, watched)] for _ in range(BLOCKS)]
    watched.close()
    means = [statistics.fmean(each) for each in zip(*times, strict=True)]
    return {
        "bare_ms": 1000 * means[0],
        "mean_ratio": means[1] / means[0],
        "median_ratio": statistics.median(ours / theirs for theirs, ours in times),
        "waits_for_own_work_a_step": own / 10,
        "added_peak_bytes": peaks[0] and peaks[1] - peaks[0],
    }


def run_tests(device):
    with tempfile.NamedTemporaryFile() as report:
        options = ["-q", "-m", "gpu", f"--junitxml={report.name}", "-p", "no:cacheprovider"]
        options += ["--collect-only"] * (device == "cpu")  # CI runs their twins.
        code = subprocess.run(
            [sys.executable, "-m", "pytest", *TESTS, *options], cwd=ROOT
        ).returncode
        cases = ElementTree.parse(report).iter("testcase")
        outcomes = {c.get("name"): [f"{e.tag}: {e.get('message')}" for e in c] for c in cases}
    return code, {name: "; ".join(found) or "passed" for name, found in outcomes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    options = parser.parse_args()
    device, began = options.device, time.monotonic()
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device. `make gpu-check DEVICE=cpu` tries the check itself.")
    code, outcomes = run_tests(device)
    results = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "versions": versions(["torch", "transformers"]),
        "tests": outcomes,
    }
    try:
        for name, size in MODELS.items():
            for label, fused in (("fused", True), ("not fused", False)):
                with waits.running_ahead():
                    found = compare(device, size if device == "cuda" else TINY, fused)
                results[f"{name}, {label}"] = found
    finally:
        results["seconds"] = time.monotonic() - began
        options.out.write_text(json.dumps(results, indent=1) + "\n")
        print(options.out.read_text())
    sys.exit(code)


if __name__ == "__main__":
    main()
