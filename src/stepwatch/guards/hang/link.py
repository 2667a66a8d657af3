"""A rank's side of its sentinel."""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from stepwatch.api.records import Incident
from stepwatch.api.run import Run
from stepwatch.guards.hang import sentinel
from stepwatch.guards.hang.heartbeat import Beat, Heartbeat
from stepwatch.run_folder import layout
from stepwatch.utils.messages import warn

_ROOT = Path(sentinel.__file__).parents[3]
_PROGRAM = f"import sys; sys.path.append({str(_ROOT)!r}); import {sentinel.__name__} as s; s.main()"


class Link:
    """Starts the sentinel, and answers it from a thread for as long as the GIL allows."""

    def __init__(self, run: Run, folder: Path, first: Beat, *, aborts: bool) -> None:
        self._run = run
        self._is_closing = False
        with contextlib.ExitStack() as parts:
            memory, stacks = (parts.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            self.heartbeat = Heartbeat(memory.fileno())
            parts.callback(self.heartbeat.close)
            self.heartbeat.write(first)
            # One that no scheduler sends, where there is a choice.
            number = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGURG
            faulthandler.register(number, stacks, all_threads=True)
            parts.callback(faulthandler.unregister, number)
            self._line, theirs = socket.socketpair()
            parts.enter_context(self._line)
            descriptors = memory.fileno(), stacks.fileno(), theirs.fileno()
            orders = sentinel.Orders(
                os.getpid(),
                threading.get_ident(),
                run.rank,
                run.world_size,
                aborts,
                str(folder),
                str(layout.rank_folder(run.folder, run.rank) / layout.INCIDENTS),
                number,
                *descriptors,
            )
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-S", "-c", _PROGRAM, json.dumps(orders)],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            self._thread = threading.Thread(target=self._answer, name="stepwatch-hang", daemon=True)
            self._thread.start()
            self._parts = parts.pop_all()

    def close(self) -> None:
        self._is_closing = True
        with self._parts:
            self._process.kill()
            self._process.wait()
            with contextlib.suppress(OSError):
                self._line.shutdown(socket.SHUT_RDWR)
            self._thread.join()

    def _answer(self) -> None:
        with contextlib.suppress(OSError), self._line.makefile() as questions:
            for number, question, content in map(json.loads, questions):
                answer: int | None = True
                if question == sentinel.ANNOUNCE:
                    self._run.forward_incident(Incident(**content))
                else:
                    ranks = self._run.ranks
                    answer = ranks.collectives_begun() if ranks.is_connected else None
                self._line.sendall(json.dumps([number, answer]).encode() + b"\n")
        if not self._is_closing:
            warn(f"HangWatchdog's process for rank {self._run.rank} has died, so hangs go unseen")
