"""`stepwatch run`. This process becomes the command, so signals and the exit code are its own."""

import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from stepwatch.hosts.automatic.orders import Orders
from stepwatch.utils.errors import StepwatchError

_NONE_FOUND = (
    "stepwatch: found no training in this command, so nothing was watched. It looks for a "
    "trainer's train() or fit(), or a backward pass that reaches the weights of a torch "
    "optimizer. The command's Python must have stepwatch installed, and keep PYTHONPATH.\n"
)


def run(command: Sequence[str], config: Path | None, run_dir: Path | None) -> NoReturn:
    import_paths = _check(config, command) if config else []
    handle, marker = tempfile.mkstemp(prefix="stepwatch-run-")
    os.close(handle)
    orders = Orders(_absolute(config), _absolute(run_dir), import_paths, marker)
    _afterwards(Path(marker))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), os.environ | orders.environment())
    except OSError as error:
        orders.training_found()
        raise StepwatchError(f"cannot start {command[0]}: {error.strerror}") from None


def _absolute(path: Path | None) -> str | None:
    return str(path.expanduser().absolute()) if path else None


def _check(config: Path, command: Sequence[str]) -> list[str]:
    """Refuse a bad configuration now, and not once the model is loaded."""
    from stepwatch.config.loading import load_config

    scripts = [Path(each) for each in command if each.endswith(".py")]
    paths = [str(Path.cwd()), *(str(each.absolute().parent) for each in (config, *scripts))]
    sys.path += paths
    load_config(config)
    return paths


def _afterwards(marker: Path) -> None:
    """Leave a process behind that waits for the command's end, and says if nothing was found."""
    has_ended, is_running = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(has_ended)
        os.set_inheritable(is_running, True)
        return
    try:
        os.setsid()  # It is to get none of the command's signals, and be none of its children.
        if not os.fork():
            for handle in (0, 1, is_running):
                os.close(handle)
            os.read(has_ended, 1)
            marker.unlink()
            os.write(2, _NONE_FOUND.encode())
    finally:
        os._exit(0)
