"""Injects faults into a two-rank run in each host, with guards and without.

Exits non-zero if a guard misses its fault, or its run ends more than 5% above the clean loss.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepwatch as sw

HOSTS = ("loop", "huggingface", "lightning")
# Each fault, with the kind of incident that must answer it.
FAULTS = {
    "nan": "nonfinite",
    "spike": "spike",
    "divergence": "rollback",
    "slow rank": "straggler",
    "hang": "hang",
}
TOLERANCE = 1.05
# How long an unguarded hang is watched. Left alone, it lasts until the process group's timeout.
PATIENCE_S = 30


def launch(folder, host, runs, args):
    """One torchrun for all `runs`. Returns once it has ended, or has hung for good."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("fault_drill_job.py"), folder, host, args.steps]
    command += [args.device, *runs]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    log, began = folder / "log", folder / "hang, unguarded" / "began"
    with (
        log.open("w") as file,
        subprocess.Popen(map(str, command), env=environment, stdout=file, stderr=file) as job,
    ):
        while job.poll() is None:
            if began.exists() and time.time() > float(began.read_text() or "inf") + PATIENCE_S:
                job.terminate()
                return
            time.sleep(0.2)
    if job.returncode:
        sys.exit(f"the job in {host} failed:\n{log.read_text()[-6000:]}")


def final_loss(run_dir):
    path = run_dir / "final-loss"
    return float(path.read_text()) if path.exists() else None


def measure(folder, fault, fault_step):
    run_dir = folder / f"{fault}, guarded"
    incidents = sw.read_incidents(run_dir)
    found = next((each for each in incidents if each["kind"] == FAULTS[fault]), None)
    lost = sum(row["guard/skipped"] for row in sw.read_metrics(run_dir) if "guard/skipped" in row)
    delay = None
    if found and fault == "hang":
        delay = f"{found['time'] - float((run_dir / 'began').read_text()):.1f} s"
        resumed_at = json.loads((run_dir / "run.json").read_text())["starts"][-1]["step"]
        lost += fault_step - 1 - resumed_at
    elif found:
        delay = f"{found['step'] - fault_step} steps"
        lost = found["evidence"].get("steps_lost", lost)
    return {
        "fault": fault,
        "delay": delay,
        "rank": found and found["rank"],
        "steps_lost": int(lost),
        "guarded": final_loss(run_dir),
        "unguarded": final_loss(folder / f"{fault}, unguarded"),
        "clean": final_loss(folder / "none, unguarded"),
        "incidents": [each["kind"] for each in incidents],
    }


def drill(host, args):
    runs = ["none, unguarded", "none, guarded", *(f"{fault}, guarded" for fault in FAULTS)]
    if not args.guarded_only:
        runs += [f"{fault}, unguarded" for fault in FAULTS]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch(folder, host, runs, args)
        rows = [measure(folder, fault, args.steps * 3 // 5 + 5) for fault in FAULTS]
        weights = {(folder / run / "weights").read_text() for run in runs[:2]}
        quiet = [each["kind"] for each in sw.read_incidents(folder / "none, guarded")]
    return {"faults": rows, "identical_without_fault": len(weights) == 1, "false_alarms": quiet}


def show(results):
    print("| Host | Fault | Found after | Steps lost | Clean | Guarded | Unguarded |")
    print("|---" * 7 + "|")
    for host, result in results.items():
        for row in result["faults"]:
            losses = [row[key] for key in ("clean", "guarded", "unguarded")]
            cells = [host, row["fault"], row["delay"] or "missed", row["steps_lost"]]
            cells += ["no end" if loss is None else f"{loss:.3f}" for loss in losses]
            print(f"| {' | '.join(map(str, cells))} |")
    for host, result in results.items():
        print(
            f"{host}, no fault: weights identical with guards: "
            f"{result['identical_without_fault']}; incidents: {result['false_alarms'] or 'none'}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", nargs="+", choices=[*HOSTS, "composer"], default=HOSTS)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--guarded-only", action="store_true")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {host: drill(host, args) for host in args.hosts}
    if args.json:
        print(json.dumps(results))
    else:
        show(results)
    return not all(
        result["identical_without_fault"]
        and all(
            row["delay"] and row["guarded"] <= TOLERANCE * row["clean"] for row in result["faults"]
        )
        for result in results.values()
    )


if __name__ == "__main__":
    sys.exit(main())
