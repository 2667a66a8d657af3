"""The callbacks' requests, such as a skip or a stop, and how the ranks agree on them."""

import math
from collections.abc import Sequence
from typing import get_args

from stepwatch.api.host import Host
from stepwatch.api.ranks import Ranks
from stepwatch.api.run import Request, Run
from stepwatch.engine.dispatch import Dispatcher
from stepwatch.utils.messages import warn

REQUESTS: tuple[Request, ...] = get_args(Request)


class Requests:
    """A request is pending on its own rank until a collective has shared it with all ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._pending: dict[Request, str] = {}
        self.agreed: dict[Request, str] = {}

    def add(self, request: Request, reason: str, *, unanimous: bool) -> None:
        is_agreed = unanimous or self._ranks.world_size == 1
        is_new = request not in self.agreed and request not in self._pending
        (self.agreed if is_agreed else self._pending).setdefault(request, reason)
        if is_new and request == "stop" and not (is_agreed and self._ranks.rank):
            asker = "" if is_agreed else f"rank {self._ranks.rank} "
            warn(f"{asker}stopping the run: {reason}")

    def votes(self) -> list[float]:
        return [float(request in self._pending) for request in REQUESTS]

    def receive_votes(self, votes: Sequence[float]) -> None:
        """Agree on each request that any rank voted for. Takes the sum of all ranks' `votes()`."""
        for request, count in zip(REQUESTS, votes, strict=True):
            if count:
                reason = self._pending.pop(request, "requested on another rank")
                self.agreed.setdefault(request, reason)

    def take(self, request: Request) -> str | None:
        """Remove an agreed request and return its reason. Return `None` if it is not agreed."""
        return self.agreed.pop(request, None)

    def withdraw(self, request: Request) -> None:
        """Remove a request, whether it is pending or agreed. All ranks must call this."""
        self._pending.pop(request, None)
        self.agreed.pop(request, None)


_BATCHES_PER_VOTE = 3


def apply_requests(requests: Requests, run: Run, hooks: Dispatcher) -> None:
    """Roll back and save, between steps. The rollback is first, so the save has its result."""
    if (reason := requests.take("rollback")) is not None:
        if not hooks.listens("on_rollback"):
            run.warn("a rollback was requested, but no callback has an on_rollback hook")
        run.health.rollback_reason = reason
        with run.paused():
            hooks.call("on_rollback")
    if requests.take("save") is not None and run.may_save:
        if run.host.checkpoints:
            run.host.checkpoints.save()
        else:
            run.warn(f"a save was requested, but {run.host.name} cannot save here")


class EvaluationInterrupt:
    """Lets a preemption interrupt an evaluation.

    The ranks vote every few batches, but only up to the number of batches that all of them have.
    """

    def __init__(self, host: Host, requests: Requests) -> None:
        self._ranks = host.ranks
        self._checkpoints = host.checkpoints
        self._requests = requests
        self._is_armed = False
        self._done = 0
        self._common_batches: float = 0

    def begin(self, *, is_possible: bool) -> None:
        checkpoints = self._checkpoints
        self._is_armed = (
            is_possible and checkpoints is not None and checkpoints.interrupts_evaluation
        )
        self._done, self._common_batches = 0, math.inf if self._ranks.world_size == 1 else 0
        if self._is_armed and checkpoints:
            checkpoints.mark_weights()

    def expect(self, count: float | None) -> None:
        if self._is_armed and self._ranks.world_size > 1:
            known = 0 if count is None or math.isinf(count) else count
            self._done, self._common_batches = 0, min(self._ranks.gather(known).values())

    def after_batch(self) -> None:
        self._done += 1
        if not self._is_armed or self._done > self._common_batches:
            return
        if self._ranks.world_size > 1:
            if self._done % _BATCHES_PER_VOTE:
                return
            self._requests.receive_votes(self._ranks.sum(self._requests.votes()))
        if "preemption" in self._requests.agreed and self._checkpoints:
            self._is_armed = False
            self._checkpoints.interrupt_evaluation()
