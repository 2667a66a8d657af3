"""The `nsys` program."""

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
# Sampling follows only nsys's own children, and this process is none.
_DEFAULTS = {"trace": "cuda,nvtx", "sample": "none", "cpuctxsw": "none"}
OURS = ("output", "session", "session-new", "capture-range", "capture-range-end", "wait")
_TIMEOUT_S = 1200

# Run by nsys in the place of a program. It hands over the environment that nsys has prepared, and
# keeps the session open for as long as the process that took it over lives.
_STAND_IN = """
import json, os, sys
lifeline = open(sys.argv[1])
print("\\n" + json.dumps(dict(os.environ)), flush=True)
lifeline.read()
"""


def find() -> str | None:
    return shutil.which("nsys")


def dashed(keyword: str) -> str:
    return keyword.lstrip("-").replace("_", "-")


def flags(options: Mapping[str, Any]) -> dict[str, list[str]]:
    """Those for `nsys launch` and those for `nsys start`."""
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
    """Returns the environment in which a program joins the session.

    Under `nsys launch` itself the job would get another process id, parent and terminal, and
    signals such as SIGUSR1 would end nsys and never arrive.
    """
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        os.mkfifo(lifeline := Path(scratch, "lifeline"))
        held = os.open(lifeline, os.O_RDWR)
        launched = subprocess.Popen(
            [
                *(find() or "nsys", "launch", f"--session-new=stepwatch-{os.getpid()}"),
                *(*launch_flags, sys.executable, "-I", "-S", "-c", _STAND_IN, str(lifeline)),
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        assert launched.stdout is not None
        said = []
        for line in launched.stdout:
            with contextlib.suppress(ValueError):
                environment = dict(json.loads(line))
                # Both must outlive the exec: nsys goes on writing, and the stand-in reading.
                os.set_inheritable(held, True)
                os.set_inheritable(os.dup(launched.stdout.fileno()), True)
                return environment
            said.append(line)
        os.close(held)
        launched.wait()
        errors.seek(0)
        raise StepwatchError(f"`nsys launch` failed: {(errors.read() + ''.join(said)).strip()}")
