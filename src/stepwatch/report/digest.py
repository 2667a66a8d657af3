"""Collects the report's data for one run, in a single pass over its rows and in bounded memory."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stepwatch.report.series import Columns, Floats, Series
from stepwatch.report.time_budget import TimeBudget
from stepwatch.run_folder import layout
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.history import rows_backwards

MAIN = ("train/loss", "grad/norm", "lr/group0")
SAVES = "stepwatch/saving"
LAYER = "grad_norm/"
RANK_KEY = re.compile(r"rank(\d+)/(.+)")
MOST_RANKS = 32

_MAIN_BUCKETS, _BUCKETS, _LAYER_BUCKETS = 3000, 300, 160
_MOST_OF_A_GROUP, _MOST_SERIES, _MOST_LAYERS, _MOST_OF_A_RANK = 24, 200, 4000, 4
_AROUND_INCIDENTS = 50
_ALWAYS = ("train", "grad", "lr", "speed", "memory", "compression", "stepwatch")


class Digest:
    def __init__(self, run: Glance, on_read: Callable[[int], None]) -> None:
        self.run = run
        self.series: dict[str, Series] = {}
        self.layers: dict[str, Series] = {}
        """Each parameter's gradient norm."""
        self.ranks: dict[str, dict[int, Series]] = {}
        self.exact: dict[str, dict[int, float]] = {key: {} for key in MAIN}
        """The unthinned values of the main curves near each incident."""
        self.left_out: set[str] = set()
        """Groups with more metrics than are charted."""
        self._first = min((int(start["step"]) for start in run.starts), default=0)
        self._last = max(run.step, self._first)
        self._group_sizes: dict[str, int] = {}
        offsets = np.arange(-_AROUND_INCIDENTS, _AROUND_INCIDENTS + 1)
        self._near = np.add.outer([each.step for each in run.incidents.shown()], offsets)
        for rank, path in rank_files(run.folder).items():
            self._read_rank(rank, path, on_read)
        self._local = set(self.ranks)

        budget, columns = TimeBudget(run), Columns()
        for row, is_current in rows_backwards(run.folder / layout.METRICS, on_read):
            budget.add(row, is_current)
            if is_current and columns.add(row):
                self._take(columns)
        self._take(columns)
        self.spent = budget.spent()

    def _take(self, columns: Columns) -> None:
        for key, steps, values in columns.take():
            if (series := self._series_for(key)) is not None:
                series.add(steps, values)
            if key in self.exact:
                self._keep_exact(key, steps, values)

    def _keep_exact(self, key: str, steps: NDArray[np.int64], values: Floats) -> None:
        near = np.isin(steps, self._near)
        self.exact[key].update(zip(steps[near].tolist(), values[near].tolist(), strict=True))

    def _series_for(self, key: str) -> Series | None:
        if key in self.series:
            return self.series[key]
        if key.startswith(LAYER):
            return self._among(self.layers, key, _MOST_LAYERS, _LAYER_BUCKETS)
        if key in self._local:
            return self._of_rank(key, 0)
        if found := RANK_KEY.fullmatch(key):
            return self._of_rank(found[2], int(found[1][:9]))
        group = key.partition("/")[0] if "/" in key else ""
        size = self._group_sizes.get(group, 0)
        is_full = size >= _MOST_OF_A_GROUP * (1 if group else 3) or (
            len(self.series) >= _MOST_SERIES and group not in _ALWAYS
        )
        if is_full and key not in (*MAIN, SAVES):
            self._leave_out(group)
            return None
        self._group_sizes[group] = size + 1
        self.series[key] = self._new(_MAIN_BUCKETS if key in MAIN else _BUCKETS)
        return self.series[key]

    def _among(self, known: dict[str, Series], key: str, most: int, buckets: int) -> Series | None:
        if key not in known and len(known) < most:
            known[key] = self._new(buckets)
        elif key not in known:
            self._leave_out(key.partition("/")[0])
        return known.get(key)

    def _of_rank(self, key: str, rank: int) -> Series | None:
        if rank >= MOST_RANKS or (key not in self.ranks and len(self.ranks) >= 2 * _MOST_OF_A_RANK):
            self._leave_out("ranks")
            return None
        ranks = self.ranks.setdefault(key, {})
        if rank not in ranks:
            ranks[rank] = self._new(_LAYER_BUCKETS)
        return ranks[rank]

    def _read_rank(self, rank: int, path: Path, on_read: Callable[[int], None]) -> None:
        def take() -> None:
            # Totals, whose keys have no "/", get the limited room first.
            for key, steps, values in sorted(columns.take(), key=lambda each: "/" in each[0]):
                has_room = key in self.ranks or len(self.ranks) < _MOST_OF_A_RANK
                if has_room and (series := self._of_rank(key, rank)):
                    series.add(steps, values)

        columns = Columns()
        for row, is_current in rows_backwards(path, on_read):
            if is_current and columns.add(row):
                take()
        take()

    def _leave_out(self, group: str) -> None:
        if len(self.left_out) < _MOST_OF_A_GROUP:
            self.left_out.add(group or "ungrouped")

    def _new(self, buckets: int) -> Series:
        return Series(self._first, self._last, buckets)


def rank_files(folder: Path) -> dict[int, Path]:
    paths = {
        rank: layout.rank_folder(folder, rank) / layout.METRICS for rank in range(1, MOST_RANKS)
    }
    return {rank: path for rank, path in paths.items() if path.exists()}
