"""Lets a preemption cut into a long evaluation."""

import math

from stepwatch.core.exchange import gather_now
from stepwatch.core.host import Host
from stepwatch.core.requests import Requests

_BATCHES_PER_VOTE = 3


class Interruption:
    """Ranks vote every few batches, but only on batches that all of them are known to have."""

    def __init__(self, host: Host, requests: Requests) -> None:
        self._ranks = host.ranks
        self._checkpoints = host.checkpoints
        self._requests = requests
        self._is_armed = False
        self._done = 0
        self._shared: float = 0

    def begin(self, *, is_possible: bool) -> None:
        checkpoints = self._checkpoints
        self._is_armed = (
            is_possible and checkpoints is not None and checkpoints.interrupts_evaluation
        )
        self._done, self._shared = 0, math.inf if self._ranks.world_size == 1 else 0
        if self._is_armed and checkpoints:
            checkpoints.mark_weights()

    def expect(self, count: float | None) -> None:
        if self._is_armed and self._ranks.world_size > 1:
            known = 0 if count is None or math.isinf(count) else count
            self._done, self._shared = 0, min(gather_now(self._ranks, known).values())

    def after_batch(self) -> None:
        self._done += 1
        if not self._is_armed or self._done > self._shared:
            return
        if self._ranks.world_size > 1:
            if self._done % _BATCHES_PER_VOTE:
                return
            self._requests.settle(self._ranks.sum(self._requests.votes()))
        if "preemption" in self._requests.agreed and self._checkpoints:
            self._is_armed = False
            self._checkpoints.interrupt_evaluation()
