"""All that the report knows of one run, in bounded memory. It catches up as the run goes on."""

import math
import os
from pathlib import Path

from stepwatch.api.metrics import eval_loss_key
from stepwatch.report.buckets import Span
from stepwatch.report.curves import MAIN_BUCKETS, Curves
from stepwatch.report.rows import Rows
from stepwatch.report.time_budget import TimeBudget
from stepwatch.run_folder import layout
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.history import number

MOST_RANKS = 32
_MOST_CELLS, _MOST_CELLS_OF_A_RANK = 1 << 18, 1 << 15


class Digest:
    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        self.run = Glance(run_dir)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.curves = Curves(Rows(self.run.folder / layout.METRICS), _MOST_CELLS)
        self.ranks = {0: self.curves}
        self.budget = TimeBudget(self.run, self.curves.rows)
        self.unread_bytes = self.read_bytes = 0

    def refresh(self, deadline: float = math.inf) -> None:
        """Read what is new, but stop at `deadline` on the monotonic clock."""
        if any(each.rows.file.is_replaced() for each in self.ranks.values()):
            self._start_afresh()
        for rank, path in self._rank_files().items():
            if rank < MOST_RANKS and rank not in self.ranks:
                self.ranks[rank] = Curves(Rows(path), _MOST_CELLS_OF_A_RANK)
        # Sizes first, so that no row is read whose launch the manifest does not have yet.
        sizes = {rank: each.rows.file.size() for rank, each in self.ranks.items()}
        self.run.refresh()
        self.unread_bytes = 0
        for rank, curves in self.ranks.items():
            listeners = [] if rank else [self.budget]
            if not curves.rows.read_new(sizes[rank], deadline, curves, *listeners):
                self.unread_bytes += sizes[rank] - curves.rows.file.offset
            curves.flush()
        self.read_bytes = sum(each.rows.file.offset for each in self.ranks.values())

    @property
    def has_more_ranks(self) -> bool:
        return max(self._rank_files(), default=0) >= MOST_RANKS

    def evaluation_loss(self) -> float | None:
        """Return the latest one that no rollback undid. It may be older than `Glance`'s rows."""
        if (key := eval_loss_key(self.curves.names())) is None or self.unread_bytes:
            return None
        curve = self.curves.curve(key, Span(), MAIN_BUCKETS)
        steps = sorted([*curve.get("to", curve.get("x", [])), *curve["broken"]], reverse=True)
        kept = (step for step in steps if not self.run.incidents.has_undone_evaluation(step))
        rows = (row for step in kept for row in self.curves.rows.within(Span(step, step)))
        return next((number(row.get(key)) for row in rows), None)

    def _rank_files(self) -> dict[int, Path]:
        paths = self.run.folder.glob(f"{layout.RANKS}/*/{layout.METRICS}")
        return {int(path.parent.name): path for path in paths if path.parent.name.isdecimal()}
