"""Prints the tables of docs/performance.md, and exits with 1 if a target is missed."""

import argparse
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

HOSTS = ("loop", "huggingface", "lightning", "composer")
MOST_TIMES_BARE = {"loop": 1.01, "huggingface": 1.02, "lightning": 1.02}
MOST_TIMES_ONE_ALL_REDUCE = 1.01
ROOT = Path(__file__).parents[2]
missed = []


def measure(case, argument, steps):
    python = [options.composer_python if argument == "composer" else sys.executable]
    if case == "ranks":
        python += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    steps = max(10, round(steps * options.scale / 5) * 5)
    with tempfile.NamedTemporaryFile() as out:
        job = ["-m", "benchmarks.cost.job", out.name, options.device, str(steps), case, argument]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(
            [*python, *job], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"{case} {argument} failed:\n{done.stderr[-4000:]}")
        return json.load(out)


def compared(seconds, name, how, bare="bare"):
    """The quartiles, over stretches of steps that ran side by side."""
    return statistics.quantiles(map(how, seconds[name], seconds[bare]), n=4)


def ratio(seconds, name, bare="bare"):
    return "{1:.3f} ({0:.3f} to {2:.3f})".format(*compared(seconds, name, operator.truediv, bare))


def added(seconds, name, bare="bare"):
    low, middle, high = (1000 * each for each in compared(seconds, name, operator.sub, bare))
    return middle, f"{middle:.2f} ms ({low:.2f} to {high:.2f})"


def ms(seconds):
    return f"{1000 * seconds:.2f} ms"


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def head(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def mean_ratio(seconds, name, bare="bare"):
    return statistics.fmean(seconds[name]) / statistics.fmean(seconds[bare])


def transformer():
    head("", "Bare step", "stepwatch", "Mean", "Background", "With it", "Bare again", "Beside it")
    for name in options.hosts:
        result = measure("transformer", name, 500)
        seconds, background_s = result["seconds"], result["background_s"]
        bare, peer = statistics.median(seconds["bare"]), list(seconds)[2]
        ours = compared(seconds, "stepwatch", operator.truediv)[1]
        cells = ms(bare), ratio(seconds, "stepwatch"), f"{mean_ratio(seconds, 'stepwatch'):.3f}"
        cells += ms(background_s), f"{ours + background_s / bare:.3f}", ratio(seconds, "bare again")
        row(name, *cells, f"{ratio(seconds, peer)}: {peer}")
        if ours > MOST_TIMES_BARE.get(name, ours):
            missed.append(f"transformer {name}")


def ranks():
    against = "To one all-reduce", "Mean"
    head("", "Bare step", "stepwatch", "Mean", *against, "Bare again", "Collectives added")
    for name in ("DDP", "FSDP2"):
        result = measure("ranks", name, 500)
        seconds, counts = result["seconds"], result["counts"]
        cells, peer = [ms(statistics.median(seconds["bare"]))], list(seconds)[2]
        for bare in ("bare", peer):
            cells += (
                ratio(seconds, "stepwatch", bare),
                f"{mean_ratio(seconds, 'stepwatch', bare):.3f}",
            )
        more = counts["stepwatch"] - counts["bare"]
        row(name, *cells, ratio(seconds, "bare again"), str(more))
        ours = compared(seconds, "stepwatch", operator.truediv, peer)[1]
        if ours > MOST_TIMES_ONE_ALL_REDUCE or more > 1:
            missed.append(f"ranks {name}")


def means(case, hosts, steps):
    head("", "Bare step", "Mean", "Standard error", "Median", "Bare again", "Background")
    for host in hosts:
        result = measure(case, host, steps)
        seconds = result["seconds"]
        bare, ours, again = map(statistics.fmean, seconds.values())
        differences = list(map(operator.sub, seconds["stepwatch"], seconds["bare"]))
        error = statistics.stdev(differences) / len(differences) ** 0.5 / bare
        cells = (
            f"{ours / bare:.3f}",
            f"{error:.3f}",
            ratio(seconds, "stepwatch"),
            f"{again / bare:.3f}",
        )
        row(host, ms(bare), *cells, ms(result["background_s"]))
        if case == "defaults" and ours / bare > MOST_TIMES_BARE.get(host, 1.02):
            missed.append(f"defaults {host}")


def mlp():
    head(
        "",
        "Bare step",
        "stepwatch adds",
        "Mean",
        "Background",
        "Peers add",
        "Share",
        "With background",
    )
    for host in options.hosts:
        result = measure("mlp", host, 3000)
        seconds, background_s = result["seconds"], result["background_s"]
        (ours, our_cell), (theirs, their_cell) = (added(seconds, n) for n in list(seconds)[1:3])
        shares = [f"{each / theirs:.2f}" for each in (ours, ours + 1000 * background_s)]
        has_target = host in ("lightning", "composer")
        peers = [their_cell, *shares] if has_target else [""] * 3
        mean = ms(statistics.fmean(seconds["stepwatch"]) - statistics.fmean(seconds["bare"]))
        row(host, ms(statistics.median(seconds["bare"])), our_cell, mean, ms(background_s), *peers)
        if has_target and ours >= theirs:
            missed.append(f"mlp {host}")


def parts():
    columns = [measure("parts", host, 3000)["seconds"] for host in options.hosts]
    head("Added to the MLP's step", *options.hosts)
    for name in list(columns[0])[1:]:
        row(name, *(ms(added(seconds, name)[0] / 1000) for seconds in columns))


def sizes():
    from benchmarks.cost.job import SIZES

    head("Model", "One read", "Added when clipping", "Added without", "Background")
    first = None
    for name in SIZES:
        result = measure("size", name, 100)
        seconds = result["seconds"]
        read = statistics.median(seconds["one read"])
        costs = [
            added(seconds, f"stepwatch, {n}", f"bare, {n}") for n in ("clipping", "not clipping")
        ]
        row(name, ms(read), *(cell for _, cell in costs), ms(result["background_s"]))
        in_reads = (max(cost for cost, _ in costs) / 1000 + result["background_s"]) / read
        first = first or in_reads
        if in_reads > first:
            missed.append(f"size {name}")


CASES = {
    "transformer": transformer,
    "defaults": lambda: means("defaults", options.hosts, 2000),
    "observed": lambda: means("defaults", ("observe", "run"), 2000),
    "unclipped": lambda: means("unclipped", ("loop",), 1000),
    "reruns": lambda: means("reruns", options.hosts[:1], 1000),
    "mlp": mlp,
    "parts": parts,
    "sizes": sizes,
    "ranks": ranks,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=HOSTS)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of steps")
parser.add_argument("--composer-python", default=str(ROOT / ".venv/composer/bin/python"))
options = parser.parse_args()
for case in options.cases:
    CASES[case]()
sys.exit(f"\nMissed the target: {', '.join(missed)}" if missed else 0)
