"""What callbacks ask for, from the asking to the agreement."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from stepwatch.core.host import Ranks
from stepwatch.core.notices import warn

Request: TypeAlias = Literal["skip", "save", "stop", "rollback", "preemption", "no more saves"]
REQUESTS: tuple[Request, ...] = get_args(Request)


class Requests:
    """A request waits on its rank until a collective has shown it to all."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._waiting: dict[Request, str] = {}
        self.agreed: dict[Request, str] = {}

    def add(self, request: Request, reason: str, *, unanimous: bool) -> None:
        settled = unanimous or self._ranks.world_size == 1
        is_new = request not in self.agreed and request not in self._waiting
        (self.agreed if settled else self._waiting).setdefault(request, reason)
        if is_new and request == "stop" and not (settled and self._ranks.rank):
            asker = "" if settled else f"rank {self._ranks.rank} "
            warn(f"{asker}stopping the run: {reason}")

    def votes(self) -> list[float]:
        return [float(request in self._waiting) for request in REQUESTS]

    def settle(self, votes: Sequence[float]) -> None:
        """Take the sum of all ranks' `votes()`."""
        for request, count in zip(REQUESTS, votes, strict=True):
            if count:
                reason = self._waiting.pop(request, "requested on another rank")
                self.agreed.setdefault(request, reason)

    def take(self, request: Request) -> str | None:
        """The reason, if `request` is agreed. It is then used up."""
        return self.agreed.pop(request, None)
