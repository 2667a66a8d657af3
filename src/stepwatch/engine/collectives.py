"""What the ranks of every framework share. Each supplies the collectives themselves."""

import json
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from stepwatch.api.ranks import Ranks
from stepwatch.utils import errors

T = TypeVar("T")


class Collectives(Ranks):
    @abstractmethod
    def gather_bytes(self, data: bytes) -> dict[int, bytes]:
        """Return each rank's `data`, unless it is empty."""

    def gather(self, message: Any) -> dict[int, Any]:
        if self.world_size == 1:
            return {} if message is None else {0: message}
        by_rank = self.gather_bytes(b"" if message is None else json.dumps(message).encode())
        # One call, since a thousand would take ten times as long.
        return dict(zip(by_rank, json.loads(b"[%b]" % b",".join(by_rank.values())), strict=True))

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        if self.world_size == 1:
            return action()
        outcome: dict[str, Any] | None = None
        if self.rank == 0:
            try:
                outcome = {"result": action()}
            except Exception as error:
                self.gather({"error": str(error), "kind": type(error).__name__})
                raise
        outcome = self.gather(outcome)[0]
        if "error" in outcome:
            kind = getattr(errors, outcome["kind"], errors.StepwatchError)
            raise kind(outcome["error"])
        result: T = outcome["result"]
        return result

    def barrier(self) -> None:
        if self.world_size > 1:
            self.sum([0.0])
