"""The curves of one metrics file: all steps thinned, and any range of them in more detail."""

import functools
import re
from collections.abc import Sequence

from stepwatch.api.metrics import eval_loss_key
from stepwatch.report.buckets import Block, Blocks, Buckets, Curve, Floats, Span, fill
from stepwatch.report.rows import Rows
from stepwatch.verdict.history import Line

LOSS, NORM, SAVES = "train/loss", "grad/norm", "stepwatch/saving"
RATE = re.compile(r"lr/group(\d{1,9})")

MAIN_BUCKETS, BUCKETS = 4096, 1024
_DETAIL_STEPS, _DETAIL_BUCKETS = 32_768, 32
"""A range is read from the file again if it has at most so many steps, or so few buckets."""
_KEPT_DETAILS = 4


@functools.lru_cache(maxsize=1 << 15)
def is_main(key: str) -> bool:
    return key in (LOSS, NORM, SAVES) or bool(RATE.fullmatch(key) or eval_loss_key([key]))


class _Tables:
    """The main curves have a table of their own, so that a flood of keys does not coarsen them."""

    def __init__(self, most_cells: int, span: Span) -> None:
        self.main = Buckets(is_main, MAIN_BUCKETS, most_cells // 4, span)
        self.others = Buckets(lambda key: not is_main(key), BUCKETS, most_cells, span)
        self.both = self.main, self.others


class Curves:
    def __init__(self, rows: Rows, most_cells: int) -> None:
        self.rows, self._most_cells = rows, most_cells
        self._whole = _Tables(most_cells, Span())
        self._details: dict[Span, _Tables] = {}
        """The ranges that were last zoomed into. New rows go to them too."""
        self._blocks = Blocks(self._take)

    @property
    def is_full(self) -> bool:
        return any(table.is_full for table in self._whole.both)

    def add(self, row: Line) -> None:
        self._blocks.add(row)

    def go_back(self, row: Line) -> None:
        self.flush()
        step = row["step"]
        for span, tables in [(Span(), self._whole), *self._details.items()]:
            for table in tables.both if step <= span.last else ():
                fill([table], self.rows.within(Span(table.forget_from(step), step - 1)))

    def flush(self) -> None:
        self._blocks.flush()

    def names(self) -> list[str]:
        return [key for table in self._whole.both for key in table.names()]

    def curve(self, key: str, span: Span, most: int) -> Curve:
        return self._table(key, span).curve(key, span, most)

    def cells(self, keys: Sequence[str], span: Span, most: int) -> Floats:
        return self._table(keys[0], span).cells(keys, span, most)

    def exact(self, span: Span, as_of: float) -> Buckets:
        """Return the main curves of a few steps, as they were at some time."""
        table = Buckets(is_main, 256, self._most_cells, span)
        fill([table], self.rows.within(span, as_of))
        return table

    def _table(self, key: str, span: Span) -> Buckets:
        which = 0 if is_main(key) else 1
        whole = self._whole.both[which]
        most_steps = max(_DETAIL_STEPS, _DETAIL_BUCKETS * self._whole.others.width)
        if whole.width == 1 or span.last - span.first > most_steps:
            return whole
        tables = self._details.pop(span, None)
        if tables is None:
            tables = _Tables(self._most_cells, span)
            fill(tables.both, self.rows.within(span))
        self._details = dict([*self._details.items(), (span, tables)][-_KEPT_DETAILS:])
        return tables.both[which]

    def _take(self, block: Block) -> None:
        for tables in (self._whole, *self._details.values()):
            for table in tables.both:
                table.add(block)
