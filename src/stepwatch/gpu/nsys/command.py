"""Runs the `nsys` program."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepwatch.utils.errors import ConfigError, StepwatchError, unknown

SESSION_VARIABLE = "NSYS_PROFILING_SESSION_ID"
HOW_TO_GET_IT = (
    "nsys is not on the PATH. It comes with the CUDA toolkit, and by itself as Nsight Systems "
    "from developer.nvidia.com/nsight-systems."
)
# CPU sampling only follows nsys's child processes, and the job is not one of them.
_DEFAULTS = {"trace": "cuda,nvtx", "sample": "none", "cpuctxsw": "none"}
RESERVED_FLAGS = ("output", "session", "session-new", "capture-range", "capture-range-end", "wait")
_TIMEOUT_S = 1200

# nsys launches this script instead of the job. It prints the environment that nsys has prepared,
# then keeps the session open by reading a FIFO until the job exits.
_PLACEHOLDER = """
import json, os, sys
fifo = open(sys.argv[1])
print("\\n" + json.dumps(dict(os.environ)), flush=True)
fifo.read()
"""


def find() -> str | None:
    return shutil.which("nsys")


def dashed(keyword: str) -> str:
    return keyword.lstrip("-").replace("_", "-")


def flags(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """Split the options into the flags of `nsys launch` and those of `nsys start`."""
    given = {dashed(key): value for key, value in options.items()}
    split: dict[str, list[str]] = {"start": [], "launch": []}
    for key, value in (_DEFAULTS | given).items():
        verb = next((verb for verb in split if key in _known_flags(verb)), None)
        if verb is None:
            raise ConfigError(unknown("nsys flag", key, set().union(*map(_known_flags, split))))
        values = value if isinstance(value, list | tuple) else [value]
        texts = (str(each).lower() if isinstance(each, bool) else str(each) for each in values)
        split[verb].append(f"--{key}={','.join(texts)}")
    return split


@functools.cache
def _known_flags(verb: str) -> set[str]:
    pattern = r"^\s*(?:-\w,\s+)?--([\w-]+)(?:\[([\w|]+)\])?"  # As in --domain-[include|exclude].
    found = re.findall(pattern, run(verb, "--help"), re.M)
    return {stem + ending for stem, endings in found for ending in endings.split("|")}


def run(*arguments: str) -> str:
    done = subprocess.run(
        [find() or "nsys", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_TIMEOUT_S,
        start_new_session=True,
    )
    if done.returncode:
        raise StepwatchError(f"`nsys {arguments[0]}` failed: {(done.stderr + done.stdout).strip()}")
    return done.stdout


def open_session(launch_flags: list[str]) -> dict[str, str]:
    """Start an nsys session, and return the environment that makes a program join it.

    Running the job under `nsys launch` itself would change its process ID, parent and terminal.
    Signals such as SIGUSR1 would then kill nsys and never reach the job.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        os.mkfifo(fifo := Path(scratch, "fifo"))
        fifo_fd = os.open(fifo, os.O_RDWR)
        launched = subprocess.Popen(
            [
                *(find() or "nsys", "launch", f"--session-new=stepwatch-{os.getpid()}"),
                *(*launch_flags, sys.executable, "-I", "-S", "-c", _PLACEHOLDER, str(fifo)),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        assert launched.stdout is not None
        output = []
        for line in launched.stdout:
            with contextlib.suppress(ValueError):
                environment = dict(json.loads(line))
                # Both must survive the exec: nsys still writes, and the placeholder still reads.
                os.set_inheritable(fifo_fd, True)
                os.set_inheritable(os.dup(launched.stdout.fileno()), True)
                return environment
            output.append(line)
        os.close(fifo_fd)
        launched.wait()
        errors.seek(0)
        raise StepwatchError(f"`nsys launch` failed: {(errors.read() + ''.join(output)).strip()}")
