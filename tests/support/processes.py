"""Runs real child processes, on loopback."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
_FOLDERS = [str(ROOT), str(ROOT / "tests/support/startup"), os.environ.get("PYTHONPATH")]
_PATH = os.pathsep.join(filter(None, _FOLDERS))


def environment():
    return {
        **os.environ,
        "PYTHONPATH": _PATH,
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
    }


def python(*arguments, check=True, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=400,
        **options,
    )
    assert not check or done.returncode == 0, f"{done.stdout[-3000:]}\n{done.stderr[-8000:]}"
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, ranks=2, **options):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return python(
        *launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments, **options
    )


def wait_until(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return found
