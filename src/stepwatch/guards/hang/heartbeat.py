"""The shared memory between a rank and its sentinel."""

import mmap
import os
import struct
from typing import NamedTuple

_BEAT, _STALL = struct.Struct("<qqq16sdd?"), struct.Struct("<qd")


class Beat(NamedTuple):
    """A rank's progress, which it writes at the start of each phase."""

    number: int
    step: int
    in_step: int
    """The beats so far in this step. Of two ranks in one step, the one with fewer is behind."""
    phase: str
    limit_s: float
    """The timeout for the next beat."""
    step_limit_s: float
    is_pause: bool
    """Whether `limit_s` is a special timeout, as for a save. Other ranks may have to wait too."""

    @property
    def poll_s(self) -> float:
        return min(max(self.step_limit_s / 20, 0.02), 1.0)


class Heartbeat:
    """The rank writes its latest `Beat`, and the sentinel how long it has seen that one."""

    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _BEAT.size + _STALL.size)
        self._memory = mmap.mmap(descriptor, _BEAT.size + _STALL.size)

    def write(self, beat: Beat) -> None:
        self._memory[: _BEAT.size] = _BEAT.pack(*beat[:3], beat.phase.encode(), *beat[4:])

    def read(self) -> Beat:
        values = list(_BEAT.unpack(self._memory[: _BEAT.size]))
        values[3] = values[3].rstrip(b"\0").decode()
        return Beat(*values)

    def write_stall(self, beat: Beat, seconds: float) -> None:
        self._memory[_BEAT.size :] = _STALL.pack(beat.number, seconds)

    def longest_stall(self, beat: Beat) -> float:
        """Return the most that a beat can have lasted, without any time spent suspended."""
        number, seconds = _STALL.unpack(self._memory[_BEAT.size :])
        return float(seconds if number == beat.number else 0) + 2 * beat.poll_s

    def close(self) -> None:
        self._memory.close()
