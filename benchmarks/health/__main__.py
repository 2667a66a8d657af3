"""Runs every case with the default callbacks, and prints what `HealthCheck` found and when.

Exits non-zero if it names fewer than 90% of the bugs, or accuses a healthy training.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.health.cases import CASES
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.judge import judge

ROOT = Path(__file__).parents[2]


def run_all(folder, seed, composer_python):
    launches = defaultdict(list)
    for name, case in CASES.items():
        # Freed memory is reused, so a leak shows only in a process that has not had one.
        is_alone = case.check == "memory_growth" or "cache" in name
        launches[case.trainer, case.ranks, is_alone and name].append(name)
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    for (trainer, ranks, _), names in launches.items():
        python = [composer_python if trainer == "composer" else sys.executable]
        if ranks > 1:
            python += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            python += ["--master-addr=127.0.0.1"]
        command = [*python, "-m", "benchmarks.health.job", folder, str(seed), *names]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"the cases in {trainer} failed:\n{done.stderr[-4000:]}")
    return {name: judge(Glance(Path(folder, name))) for name in CASES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--composer-python", default=str(ROOT / ".venv/composer/bin/python"))
    options = parser.parse_args()
    verdicts = defaultdict(list)
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            for name, verdict in run_all(folder, seed, options.composer_python).items():
                verdicts[name].append(verdict)

    named, accused = [], []
    print("| Bug | Ranks | Check | Steps until found | Other findings |\n" + "|---" * 5 + "|")
    for name, case in CASES.items():
        found = [{f["check"]: f["step"] for f in each.findings} for each in verdicts[name]]
        others = sorted({check for each in found for check in each} - {case.check})
        if case.check:
            named += [case.check in each for each in found]
            delays = [f[case.check] - case.onset if case.check in f else "missed" for f in found]
            cells = name, case.ranks, case.check, ", ".join(map(str, delays)), ", ".join(others)
            print(f"| {' | '.join(map(str, cells))} |")
        else:
            accused += [
                each.findings or each.health not in ("healthy", "recovered")
                for each in verdicts[name]
            ]
            for each in verdicts[name]:
                if each.health != "healthy":
                    print(f"{name} is {each.health}: {each.went_wrong}", file=sys.stderr)
    print(f"\nBugs named by the right check: {sum(named)} of {len(named)}")
    print(f"Healthy trainings accused: {sum(map(bool, accused))} of {len(accused)}")
    return sum(named) < 0.9 * len(named) or any(accused)


if __name__ == "__main__":
    sys.exit(main())
