"""Restarts this program in the same process, with a new environment."""

import multiprocessing
import os
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from stepwatch.api.ranks import Ranks

CHILD_RANKS = "STEPWATCH_CHILD_RANKS"
"""The environment variable that lists the process IDs of the ranks that this rank launched."""


def why_impossible(ranks: Ranks) -> str | None:
    has_program = hasattr(sys.modules["__main__"], "__file__") or "-c" in sys.orig_argv
    if (
        not has_program
        or sys.argv[0] in ("", "-")
        or hasattr(sys, "ps1")
        or "ipykernel" in sys.modules
    ):
        return "an interactive session cannot be restarted under nsys"
    if multiprocessing.parent_process() is not None:
        return "a spawned worker cannot be restarted under nsys"
    if ranks.world_size > 1 and "MASTER_PORT" not in os.environ:
        return "without MASTER_ADDR and MASTER_PORT, the ranks cannot reconnect after a restart"
    return None


def new_rendezvous(ranks: Ranks) -> dict[str, str]:
    """Return the environment for a new rendezvous. Call this on all ranks.

    The launcher's store cannot be reused, because it holds the ranks' old addresses.
    """
    if ranks.world_size == 1:
        return {}

    def free_port() -> int:
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])

    port = ranks.on_rank_zero(free_port)
    this_rank = [socket.gethostname(), os.getpid()]
    processes = ranks.gather([socket.gethostname(), os.getppid(), os.getpid()]).values()
    return {
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        CHILD_RANKS: " ".join(str(pid) for *parent, pid in processes if parent == this_rank),
    }


def _initial_directory() -> str:
    """Infer the working directory that the program was started in."""
    main, here = sys.modules["__main__"], str(Path.cwd())
    script = str(getattr(main, "__file__", ""))
    if script.endswith(os.sep + sys.argv[0]) and sys.argv[0] in sys.orig_argv:
        return script.removesuffix(sys.argv[0])
    shell_cwd = os.environ.get("PWD", "")  # `-m` puts the initial directory on `sys.path`.
    moved = getattr(main, "__spec__", None) and here not in sys.path and shell_cwd in sys.path
    return shell_cwd if moved and shell_cwd else here


def restart(environment: Mapping[str, str]) -> NoReturn:
    """Replace this process. Unlike `sys.argv`, `sys.orig_argv` has Python's flags and `-m`."""
    os.chdir(_initial_directory())
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
