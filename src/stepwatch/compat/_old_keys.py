"""Has one of our monitors log under a predecessor's keys too."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from stepwatch.api.host import Scalar, Statistic
from stepwatch.api.metrics import Reduce
from stepwatch.api.run import Run

Translate = Callable[[Mapping[str, Scalar]], Mapping[str, Scalar]]


class _Logging:
    def __init__(self, run: Run, translate: Translate, groups: Mapping[str, str]) -> None:
        self._run, self._translate, self._groups = run, translate, groups

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def log(self, metrics: Mapping[str, Scalar], *, reduce: Reduce = "mean") -> None:
        self._run.log({**metrics, **self._translate(metrics)}, reduce=reduce)

    def log_each(self, group: str, statistic: Statistic, *, reduce: Reduce = "none") -> None:
        for each in (group, self._groups[group]):
            self._run.log_each(each, statistic, reduce=reduce)


def with_old_keys(run: Run, translate: Translate, **groups: str) -> Run:
    """`run`, for one hook. `groups` renames what is logged for each parameter."""
    return cast(Run, _Logging(run, translate, groups))


def renamed(old_keys: Mapping[str, str], unit: float = 1) -> Translate:
    """`old_keys` has the old key for each of ours."""
    return lambda metrics: {
        old: metrics[ours] if unit == 1 else metrics[ours] / unit
        for ours, old in old_keys.items()
        if ours in metrics
    }
