"""Injects faults in three trainers, on one rank and two, and scores the incidents' causes.

Exits non-zero if fewer than 90% of the causes are right, more than 3% are wrong, or the bad sample
is among the first three named in fewer than 90% of its incidents.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import stepwatch as sw
from benchmarks.causes.faults import FAULTS
from benchmarks.causes.parts import BAD

ROOT = Path(__file__).parents[2]
TRAINERS = ("loop", "huggingface", "lightning")
GRADES = ("right", "unknown", "wrong", "no incident")


def launch(folder, trainer, ranks, seed, names=()):
    python = [sys.executable]
    if ranks > 1:
        python += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        python += ["--master-addr=127.0.0.1"]
    command = [*python, "-m", "benchmarks.causes.job", str(folder), trainer, str(seed), *names]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=1800
    )
    if done.returncode:
        sys.exit(f"the faults in {trainer} on {ranks} ranks failed:\n{done.stderr[-4000:]}")


def diagnosed(folder):
    return [each for each in sw.read_incidents(folder) if "cause" in each["evidence"]]


def grade(fault, incident):
    cause = incident["evidence"]["cause"]
    return "right" if cause == fault.cause else "unknown" if cause == "unknown" else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--trainers", nargs="+", default=TRAINERS, choices=TRAINERS)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--verbose", action="store_true", help="print what was not right")
    options = parser.parse_args()
    first, every, places = defaultdict(Counter), Counter(), []
    for trainer, ranks, seed in itertools.product(options.trainers, options.ranks, options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            launch(folder, trainer, ranks, seed)
            for name, fault in FAULTS.items():
                incidents = diagnosed(Path(folder, name))
                grades = [grade(fault, each) for each in incidents]
                first[name][next(iter(grades), "no incident")] += 1
                every.update(grades)
                if fault.has_bad_sample:
                    places += [BAD in e["evidence"]["suspect_samples"][:3] for e in incidents]
                for each, its_grade in zip(incidents, grades, strict=True):
                    if options.verbose and its_grade != "right":
                        print(name, trainer, ranks, seed, each["message"], file=sys.stderr)

    print(f"| Fault | Cause | {' | '.join(GRADES)} |\n" + "|---" * 6 + "|")
    for name, counts in first.items():
        print(f"| {name} | {FAULTS[name].cause} | {' | '.join(str(counts[g]) for g in GRADES)} |")
    total = sum(first.values(), Counter())
    del total["no incident"]
    for title, counts in (("Each run's first incident", total), ("All incidents", every)):
        print(f"{title}: {counts.total()}, " + ", ".join(f"{counts[g]} {g}" for g in GRADES[:3]))
    print(f"The bad sample is among the first three in {sum(places)} of {len(places)} incidents")
    is_right = total["right"] >= 0.9 * total.total() and total["wrong"] <= 0.03 * total.total()
    return not (is_right and sum(places) >= 0.9 * len(places))


if __name__ == "__main__":
    sys.exit(main())
