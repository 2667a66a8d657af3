"""Starts this program again, in the same process and another environment."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from stepwatch.api.host import Ranks

CHILD_RANKS = "STEPWATCH_CHILD_RANKS"
"""The process ids of the ranks that this one launched."""


def why_impossible(ranks: Ranks) -> str | None:
    has_program = hasattr(sys.modules["__main__"], "__file__") or "-c" in sys.orig_argv
    if (
        not has_program
        or sys.argv[0] in ("", "-")
        or hasattr(sys, "ps1")
        or "ipykernel" in sys.modules
    ):
        return "an interactive session cannot be started again"
    if multiprocessing.parent_process() is not None:
        return "a spawned worker cannot be started again"
    if ranks.world_size > 1 and "MASTER_PORT" not in os.environ:
        return "ranks that did not meet through MASTER_ADDR and MASTER_PORT cannot meet again"
    return None


def new_meeting_place(ranks: Ranks) -> dict[str, str]:
    """On all ranks. The launcher's store would give them each other's old addresses."""
    if ranks.world_size == 1:
        return {}

    def free_port() -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])

    port = ranks.on_rank_zero(free_port)
    ours = [socket.gethostname(), os.getpid()]
    family = ranks.gather([socket.gethostname(), os.getppid(), os.getpid()]).values()
    return {
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        CHILD_RANKS: " ".join(str(pid) for *parent, pid in family if parent == ours),
    }


def _first_folder() -> str:
    """Where the program began, as far as Python's start has left a trace of it."""
    main, here = sys.modules["__main__"], str(Path.cwd())
    script = str(getattr(main, "__file__", ""))
    if script.endswith(os.sep + sys.argv[0]) and sys.argv[0] in sys.orig_argv:
        return script.removesuffix(sys.argv[0])
    shells = os.environ.get("PWD", "")  # `-m` puts the first folder on the path.
    is_moved = getattr(main, "__spec__", None) and here not in sys.path and shells in sys.path
    return shells if is_moved and shells else here


def restart(environment: Mapping[str, str]) -> NoReturn:
    """`sys.orig_argv` has the interpreter's flags and `-m`, which `sys.argv` has lost."""
    os.chdir(_first_folder())
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
