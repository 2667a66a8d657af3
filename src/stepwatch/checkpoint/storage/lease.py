"""Keeps a second job out of a remote folder."""

import contextlib
import json
import os
import socket
import threading
import time
from typing import Any

import psutil

from stepwatch.utils.errors import RunFolderError

RENEW_S = 5.0
_MISSED_RENEWALS = 3


class Lease:
    """A lock file that its holder keeps rewriting. Two jobs that start together can both get it."""

    def __init__(self, fs: Any, path: str, where: str) -> None:
        self._fs = fs
        self._path = path
        if self._is_held():
            raise RunFolderError(f"{where} is in use by a run that is still going")
        self._renew()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="stepwatch-lease", daemon=True)
        self._thread.start()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(Exception):
            self._fs.rm_file(self._path)

    def _is_held(self) -> bool:
        """Watch for a renewal. The timestamp's age is useless, as machines' clocks may differ."""
        first = self._read()
        if first is None:
            return False
        if first.get("hostname") == socket.gethostname() and not psutil.pid_exists(first["pid"]):
            return False
        deadline = time.monotonic() + _MISSED_RENEWALS * RENEW_S
        while time.monotonic() < deadline:
            time.sleep(RENEW_S / 10)
            if (latest := self._read()) != first:
                return latest is not None
        return False

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._fs.cat_file(self._path)))
        except (FileNotFoundError, ValueError):
            return None

    def _renew(self) -> None:
        holder = {"hostname": socket.gethostname(), "pid": os.getpid(), "time": time.time()}
        self._fs.pipe_file(self._path, json.dumps(holder).encode())

    def _serve(self) -> None:
        while not self._released.wait(RENEW_S):
            with contextlib.suppress(Exception):  # An outage will show in the next save.
                self._renew()
