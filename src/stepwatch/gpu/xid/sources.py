"""The sources of Xid errors. Each reports only new errors, and never clears its log."""

import os
import stat
import subprocess
import time
from pathlib import Path
from typing import Protocol

from stepwatch.gpu import driver
from stepwatch.gpu.xid.parsing import XidError, address, parse

_KERNEL_LOGS = (Path("/dev/kmsg"), Path("/var/log/kern.log"))
_DMESG_EVERY_S = 5.0
_MAX_EVENTS = 64
_RECOVERIES = {0: "None", 1: "GPU Reset", 2: "Node Reboot", 3: "Drain P2P", 4: "Drain and Reset"}


class Source(Protocol):
    def read(self, *, is_last: bool) -> list[XidError]:
        """Return the new errors. Raise `driver.UnavailableError` or `OSError` if it is broken."""

    def close(self) -> None: ...


class LogFile:
    """The kernel's own ring buffer, or a file that is appended to and rotated."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._unfinished = b""
        try:
            os.lseek(self._descriptor, 0, os.SEEK_END)
            self._drain()  # Opening a folder succeeds, so fail on the first read.
        except OSError:
            self.close()
            raise

    def read(self, *, is_last: bool) -> list[XidError]:
        data = self._unfinished + self._drain()
        if self._reopen_if_rotated():
            data += b"\n" + self._drain()
        *lines, self._unfinished = (data + b"\n" * is_last).split(b"\n")
        return _parsed(b"\n".join(lines).decode(errors="replace"))

    def close(self) -> None:
        os.close(self._descriptor)

    def _drain(self) -> bytes:
        chunks: list[bytes] = []
        while True:
            try:
                chunk = os.read(self._descriptor, 1 << 16)
            except BrokenPipeError:
                continue  # The ring buffer overflowed. The next read gives its oldest line.
            except BlockingIOError:
                chunk = b""
            if not chunk:
                return b"".join(chunks)
            chunks.append(chunk)

    def _reopen_if_rotated(self) -> bool:
        opened = os.fstat(self._descriptor)
        if not stat.S_ISREG(opened.st_mode) or not self._path.exists():
            return False
        is_truncated = opened.st_size < os.lseek(self._descriptor, 0, os.SEEK_CUR)
        if not is_truncated and os.path.samestat(opened, self._path.stat()):
            return False
        descriptor = os.open(self._path, os.O_RDONLY)
        self.close()
        self._descriptor = descriptor
        return True


class Dmesg:
    """Polls `dmesg`, for a container that may read the kernel log but has no /dev/kmsg."""

    def __init__(self) -> None:
        self._read_at = 0.0
        self._known = set(self._lines())

    def read(self, *, is_last: bool) -> list[XidError]:
        if not is_last and time.monotonic() - self._read_at < _DMESG_EVERY_S:
            return []
        lines, known = self._lines(), self._known
        self._known = set(lines)
        return _parsed("\n".join(line for line in lines if line not in known))

    def close(self) -> None:
        pass

    def _lines(self) -> list[str]:
        self._read_at = time.monotonic()
        try:
            done = subprocess.run(["dmesg"], capture_output=True, timeout=30)
        except subprocess.TimeoutExpired as error:
            raise OSError(str(error)) from None
        if done.returncode:
            raise OSError(done.stderr.decode(errors="replace").strip())
        return [
            line for line in done.stdout.decode(errors="replace").splitlines() if "NVRM" in line
        ]


class NvmlEvents:
    def __init__(self) -> None:
        self._nvml = driver.Nvml()
        try:
            self._nvml.listen_for_xids()
        except driver.UnavailableError:
            self.close()
            raise

    def read(self, *, is_last: bool) -> list[XidError]:
        errors: list[XidError] = []
        # Bounded, since a lost GPU is reported on every call.
        while len(errors) < _MAX_EVENTS and (events := self._nvml.next_xids()):
            for code, bus_id, recovery in events:
                text = ""
                if recovery is not None:  # Use the kernel log's wording, which `look_up` parses.
                    name = _RECOVERIES.get(recovery, "see nvidia-smi -q")
                    text = f"GPU recovery action changed to {recovery:#x} ({name})"
                errors.append(XidError(code, address(bus_id), text))
        return errors

    def close(self) -> None:
        self._nvml.close()


def open_sources(kernel_log: Path | None) -> tuple[list[Source], list[str]]:
    """Return the sources that work, most detailed first, and why the others do not."""
    sources: list[Source] = []
    faults: list[str] = []
    for path in [kernel_log] if kernel_log else [*_KERNEL_LOGS, None]:
        try:
            sources.append(LogFile(path) if path else Dmesg())
            faults.clear()
            break
        except OSError as error:
            faults.append(f"{path or 'dmesg'}: {error.strerror or error}")
    try:
        sources.append(NvmlEvents())
    except driver.UnavailableError as error:
        faults.append(str(error))
    return sources, faults


def _parsed(text: str) -> list[XidError]:
    return [error for line in text.split("\n") if (error := parse(line))]
