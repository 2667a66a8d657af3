"""Collectives such as `gather`, built from all-reduce sums alone.

An exchange is a generator: it yields numbers and is sent their sums over all ranks. The same code
can therefore run one round per step inside the step's collective, or all rounds at once.
"""

import json
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from stepwatch.api.host import Ranks
from stepwatch.utils import errors

T = TypeVar("T")
Exchange = Generator[list[float], list[float], T]

# A float64 holds this many bytes exactly.
_BYTES_PER_NUMBER = 6


class PendingExchange(Generic[T]):
    """An exchange in progress. `next_round` holds the numbers to sum, or `None` once it is done."""

    result: T

    def __init__(self, exchange: Exchange[T]) -> None:
        self._exchange = exchange
        self.next_round: list[float] | None = next(exchange)

    def receive(self, sums: list[float]) -> None:
        try:
            self.next_round = self._exchange.send(sums)
        except StopIteration as done:
            self.next_round, self.result = None, done.value

    def finish(self, ranks: Ranks) -> T:
        """Run the remaining rounds with collectives of their own."""
        while self.next_round is not None:
            self.receive(ranks.sum(self.next_round))
        return self.result


def gather(ranks: Ranks, message: Any) -> Exchange[dict[int, Any]]:
    """Gather each rank's JSON `message`, by rank. If all pass `None`, this takes only one round."""
    mine = [] if message is None else _encode(message)
    sizes = [0.0] * ranks.world_size
    sizes[ranks.rank] = len(mine)
    sizes = yield sizes
    if not any(sizes):
        return {}
    before, after = int(sum(sizes[: ranks.rank])), int(sum(sizes[ranks.rank + 1 :]))
    numbers = yield [0.0] * before + mine + [0.0] * after
    messages, start = {}, 0
    for rank, size in enumerate(map(int, sizes)):
        if size:
            messages[rank] = _decode(numbers[start : start + size])
            start += size
    return messages


def with_extra_sums(exchange: Exchange[T], numbers: list[float]) -> Exchange[tuple[T, list[float]]]:
    """Run `exchange`, and also sum `numbers` in its first round."""
    first = next(exchange)
    sums = yield first + numbers
    reply, extra = sums[: len(first)], sums[len(first) :]
    try:
        while True:
            reply = yield exchange.send(reply)
    except StopIteration as done:
        return done.value, extra


class SlowGathers:
    """Gathers that take one round in each step's collective."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._pending: list[PendingExchange[dict[int, Any]]] = []

    def start(self, message: Any) -> Callable[[bool], dict[int, Any] | None]:
        if self._ranks.world_size == 1:
            return lambda waits: self._ranks.gather(message)
        exchange = PendingExchange(gather(self._ranks, message))
        self._pending.append(exchange)

        def result(waits: bool) -> dict[int, Any] | None:
            is_ready = waits or exchange.next_round is None
            return exchange.finish(self._ranks) if is_ready else None

        return result

    @property
    def next_round(self) -> list[float]:
        return [number for each in self._pending for number in each.next_round or ()]

    def receive(self, sums: list[float]) -> None:
        for each in self._pending:
            if size := len(each.next_round or ()):
                each.receive(sums[:size])
                sums = sums[size:]
        self._pending = [each for each in self._pending if each.next_round is not None]


class Collectives(Ranks):
    """The base of each framework's ranks. It builds the other collectives from `sum`."""

    def gather(self, message: Any) -> dict[int, Any]:
        if self.world_size == 1:
            return {} if message is None else {0: message}
        return PendingExchange(gather(self, message)).finish(self)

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
        self.gather(None)


def _encode(message: Any) -> list[float]:
    data = json.dumps(message).encode()
    return [
        float(int.from_bytes(data[start : start + _BYTES_PER_NUMBER], "little"))
        for start in range(0, len(data), _BYTES_PER_NUMBER)
    ]


def _decode(numbers: list[float]) -> Any:
    data = b"".join(int(number).to_bytes(_BYTES_PER_NUMBER, "little") for number in numbers)
    return json.loads(data.rstrip(b"\0"))
