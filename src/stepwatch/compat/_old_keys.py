"""Makes a stepwatch monitor also log under the keys of an earlier library."""

from collections.abc import Callable, Mapping
from typing import Any, cast

from stepwatch.api.arrays import Scalar
from stepwatch.api.metrics import Reduce
from stepwatch.api.optimization import Statistic
from stepwatch.api.run import Run

Translate = Callable[[Mapping[str, Scalar]], Mapping[str, Scalar]]


class _RunWithOldKeys:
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
    """Wrap `run` for one hook. `groups` maps the prefixes of per-parameter keys to old prefixes."""
    return cast(Run, _RunWithOldKeys(run, translate, groups))


def renamed(old_keys: Mapping[str, str], unit: float = 1) -> Translate:
    """Return a translation from stepwatch's keys to `old_keys`, which divides values by `unit`."""
    return lambda metrics: {
        old: metrics[key] if unit == 1 else metrics[key] / unit
        for key, old in old_keys.items()
        if key in metrics
    }
