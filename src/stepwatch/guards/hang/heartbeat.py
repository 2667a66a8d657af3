"""What a training process tells its sentinel, through shared memory."""

import mmap
import os
import struct
from typing import NamedTuple

_LAYOUT = struct.Struct("<qqq16sdd?")


class Beat(NamedTuple):
    number: int
    step: int
    in_step: int
    """Beats since this step's number came up. Of two ranks, the one with fewer is behind."""
    phase: str
    limit_s: float
    """How long the next beat may take."""
    step_limit_s: float
    is_pause: bool
    """Whether `limit_s` is a special allowance, during which other ranks may have to wait."""


class Heartbeat:
    def __init__(self, descriptor: int) -> None:
        os.ftruncate(descriptor, _LAYOUT.size)
        self._memory = mmap.mmap(descriptor, _LAYOUT.size)

    def write(self, beat: Beat) -> None:
        self._memory[:] = _LAYOUT.pack(*beat[:3], beat.phase.encode(), *beat[4:])

    def read(self) -> Beat:
        values = list(_LAYOUT.unpack(self._memory[:]))
        values[3] = values[3].rstrip(b"\0").decode()
        return Beat(*values)

    def close(self) -> None:
        self._memory.close()
