"""How long the command line and the import take, beside `import torch`, each in a new process."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

MOST_OF_TORCH, ROUNDS = 0.2, 9
TIMED = "import time; {before}; t = time.perf_counter(); {timed}; print(time.perf_counter() - t)"


def whole(*command):
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def within(timed, before="import torch"):
    return float(
        subprocess.check_output([sys.executable, "-c", TIMED.format(before=before, timed=timed)])
    )


# With each, whether it has the target.
WORK = {
    "`import torch`": (lambda: within("import torch", "pass"), False),
    "`stepwatch --help`, with Python's start": (
        lambda: whole(Path(sys.executable).with_name("stepwatch"), "--help"),
        True,
    ),
    "`import stepwatch` after torch": (lambda: within("import stepwatch"), True),
    "The same, and the first use of `Watch`": (
        lambda: within("from stepwatch import Watch"),
        False,
    ),
}


def main():
    rounds = [[measure() for measure, _ in WORK.values()] for _ in range(ROUNDS + 1)][1:]
    print("| Work | Time | Share of `import torch` (range) |\n|---|---|---|")
    is_missed = False
    for index, (name, (_, has_target)) in enumerate(WORK.items()):
        shares = [each[index] / each[0] for each in rounds]
        share, seconds = statistics.median(shares), statistics.median(e[index] for e in rounds)
        spread = f"{min(shares):.3f} to {max(shares):.3f}"
        print(f"| {name} | {1000 * seconds:.0f} ms | {share:.3f} ({spread}) |")
        is_missed |= has_target and share > MOST_OF_TORCH
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
