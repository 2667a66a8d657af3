"""The thread that watches one node."""

import subprocess
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from stepwatch.api.run import Run
from stepwatch.gpu import driver
from stepwatch.gpu.xid.actions import Actions
from stepwatch.gpu.xid.catalogue import look_up
from stepwatch.gpu.xid.parsing import XidError
from stepwatch.gpu.xid.sources import Source
from stepwatch.utils.errors import describe
from stepwatch.utils.messages import warn

_POLL_S = 0.1
_DUPLICATE_S = 60.0
_COMMAND_TIMEOUT_S = 60


class Watcher:
    """Reports incidents and runs commands on its own thread, because training may be stuck."""

    def __init__(
        self,
        run: Run,
        sources: Sequence[Source],
        actions: Mapping[int, Actions],
        own_gpus: Mapping[str, int] | None,
        hostname: str,
    ) -> None:
        """`own_gpus` maps the job's PCI addresses on this node to ranks, if all are known."""
        self.waiting: deque[tuple[XidError, Actions]] = deque()
        """The errors that the training thread has yet to act on."""
        self.has_seen_corruption = False
        self._run = run
        self._sources = list(sources)
        self._actions = actions
        self.own_gpus = own_gpus
        self._hostname = hostname
        self._seen_at: dict[tuple[int, str], dict[str, float]] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="stepwatch-xid", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Read the sources one last time, then stop the thread."""
        self._closing.set()
        self._thread.join(2 * _COMMAND_TIMEOUT_S)

    def _poll(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_POLL_S)
            for source in list(self._sources):
                try:
                    errors = source.read(is_last=is_last)
                except (OSError, driver.UnavailableError) as error:
                    warn(f"Xid can no longer read a source on {self._hostname} ({describe(error)})")
                    self._sources.remove(source)
                    source.close()
                else:
                    for each in filter(self._is_new, errors):
                        self._handle(each)
        for source in self._sources:
            source.close()

    def _is_new(self, error: XidError) -> bool:
        """Drop duplicates: an error prints many lines, and two sources report it.

        One of the reports may lack the GPU's address.
        """
        now = time.monotonic()
        seen = self._seen_at.setdefault((error.code, look_up(error).action), {})
        same: Collection[str] = (error.gpu, "") if error.gpu else list(seen)
        is_new = all(now - seen.get(gpu, -_DUPLICATE_S * 2) > _DUPLICATE_S for gpu in same)
        seen[error.gpu] = now
        return is_new

    def _handle(self, error: XidError) -> None:
        entry, own = look_up(error), self.own_gpus
        is_ours = own is None or not error.gpu or error.gpu in own
        actions = self._actions.get(error.code, Actions((entry.action,)))
        if "ignore" in actions.words:
            return
        if not is_ours:
            actions = Actions(("warn",))
        if entry.corrupts_state and "stop" in actions.words and "save" not in actions.words:
            actions = actions._replace(words=(*actions.words, "forbid_saves"))
            self.has_seen_corruption = True
        self._report(error, actions, is_ours)
        for command in actions.commands:
            _run_command(command, error)
        self.waiting.append((error, actions))

    def _report(self, error: XidError, actions: Actions, is_ours: bool) -> None:
        entry, words = look_up(error), actions.words
        rank = (self.own_gpus or {}).get(error.gpu)
        gpu = f"GPU {error.gpu}" if error.gpu else "a GPU"
        gpu += f" of {self._hostname}" + (f" (rank {rank})" if rank is not None else "")
        message = f"Xid {error.code} on {gpu}: {entry.meaning}."
        if error.text:
            message += f' The driver says "{error.text}".'
        if not is_ours:
            message += " This job does not use that GPU."
        elif "forbid_saves" in words:
            message += " Training stops without saving, so resume from the last checkpoint."
        elif "stop" in words:
            message += " Training stops."
        done: list[str] = [word for word in ("stop", "save") if word in words]
        done += ["command"] * bool(actions.commands) + ["call"] * bool(actions.functions)
        evidence = {"xid": error.code, **error._asdict(), "hostname": self._hostname}
        del evidence["code"]
        self._run.report(
            "xid",
            f"{message} {entry.advice}",
            action=next(iter(done), "warn"),
            evidence=evidence,
            rank=rank,
        )


def _run_command(template: Sequence[str], error: XidError) -> None:
    """Fill in only the code and the address. The process name is not safe to pass on."""
    command = [
        each.replace("{xid}", str(error.code)).replace("{gpu}", error.gpu) for each in template
    ]
    try:
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=_COMMAND_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError) as failure:
        warn(f"the command for Xid {error.code} failed ({describe(failure)})")
