"""Finds a rank that enters a block alone, before its collectives run into the others' own.

The ranks meet in the process group's store, which needs no collective. A rank that has gone on
cannot answer, since it waits in DDP. So a thread answers for it.
"""

import contextlib
import threading
import time
import uuid
from typing import Any

from torch.distributed import distributed_c10d

from stepwatch.api.ranks import Ranks
from stepwatch.utils.errors import StepwatchError

c10d: Any = distributed_c10d

_ANSWER_EVERY_S = 1.0
_LONGEST_NAP_S = 0.05


def store_under(prefix: str) -> Any:
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def all_arrive(name: str, within_s: float) -> bool:
    """Whether all ranks call this with the same name. Late ones get the same answer."""
    store, until = store_under(f"stepwatch/{name}"), time.monotonic() + within_s
    store.add("arrived", 1)
    while store.add("arrived", 0) < c10d.get_world_size() and time.monotonic() < until:
        time.sleep(_LONGEST_NAP_S)
    answer = "yes" if store.add("arrived", 0) == c10d.get_world_size() else "no"
    return bool(store.compare_set("answer", "", answer) == b"yes")


class Meetings:
    """Build it on all ranks."""

    def __init__(self, ranks: Ranks, *, compares_collectives: bool = True) -> None:
        """Ranks that send to each other count different numbers of collectives."""
        self._ranks = ranks
        self._entered = 0
        self._is_closing = threading.Event()
        self._thread: threading.Thread | None = None
        if ranks.world_size == 1:
            return
        name = ranks.on_rank_zero(lambda: f"stepwatch/{uuid.uuid4().hex}")
        self._store = store_under(name)
        if compares_collectives:
            self._thread = threading.Thread(
                target=self._answer, name="stepwatch-ranks", daemon=True
            )
            self._thread.start()

    def meet(self, block: str, step: int) -> None:
        """Return once all ranks have called this, and raise if one of them has gone on instead."""
        ranks = self._ranks
        if ranks.world_size == 1:
            return
        self._entered += 1
        store, key, since = self._store, str(self._entered), time.monotonic()
        store.set(f"{key}/collectives", str(ranks.collectives_begun()))
        store.add(key, 1)
        while store.add(key, 0) < ranks.world_size:
            waited_s = time.monotonic() - since
            if store.check([f"{key}/absent"]):
                others = f"rank {store.get(f'{key}/absent').decode()} went on without entering it"
            elif waited_s > store.timeout.total_seconds():
                others = f"not all others did within {waited_s:.0f} s"
            else:
                time.sleep(min(waited_s / 10, _LONGEST_NAP_S))
                continue
            raise StepwatchError(
                f"rank {ranks.rank} entered {block} after step {step}, but {others}. All ranks "
                f"must enter it, so move `if rank == 0:` inside the `with` block."
            )

    def close(self) -> None:
        self._is_closing.set()
        if self._thread:
            self._thread.join()

    def _answer(self) -> None:
        with contextlib.suppress(Exception):  # The process group may be gone.
            while not self._is_closing.wait(_ANSWER_EVERY_S):
                begun = self._ranks.collectives_begun()  # Before `_entered`, which moves first.
                key = f"{self._entered + 1}/collectives"
                if self._store.check([key]) and begun > int(self._store.get(key)):
                    self._store.set(key.replace("collectives", "absent"), str(self._ranks.rank))
