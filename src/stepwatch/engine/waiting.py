"""Long work on some ranks, while no rank waits long in one collective.

NCCL ends a job whose collective takes more than ten minutes, as hashing a checkpoint may.
"""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar, cast

from stepwatch.api.ranks import Ranks

T = TypeVar("T")

ROUND_S = 1.0


def patiently(ranks: Ranks, work: Callable[[], T]) -> "futures.Future[T]":
    """Call on all ranks, and return once all are done. `work` must use no collective.

    The result is a future, so that a rank whose work has failed can still tell the others.
    """
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    if ranks.world_size == 1:
        run()
        return outcome
    threading.Thread(target=run, name="stepwatch-storage", daemon=True).start()
    while ranks.sum([float(bool(futures.wait([outcome], ROUND_S).not_done))])[0]:
        pass
    return outcome


def patiently_on_rank_zero(ranks: Ranks, work: Callable[[], T]) -> T:
    """Like `Ranks.on_rank_zero`, for work that may take long."""
    outcome = patiently(ranks, lambda: None if ranks.rank else work())
    return cast(T, ranks.on_rank_zero(outcome.result))
