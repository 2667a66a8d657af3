"""Gradient norms, computed inside the step, because MindSpore's callbacks never see a gradient."""

import math
import time
from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from stepwatch.api.optimization import Statistic
from stepwatch.backends.mindspore.arrays import norms, statistic
from stepwatch.utils.errors import ConfigError, unknown
from stepwatch.utils.messages import warn
from stepwatch.utils.patches import Patches

_NAMES = ("grad_norm",)
_NEVER_WRITTEN = -1.0
_GRAPH_KEY = "_create_time"
"""A cell's private attribute that is part of the key of its compiled graph."""


class Probe(nn.Cell):  # type: ignore[misc, unused-ignore]
    """Wraps the `grad_reducer`, and stores each gradient's norm in a parameter."""

    def __init__(self, reducer: Any, count: int, *, sees_local: bool) -> None:
        super().__init__(auto_prefix=False)
        self.reducer = reducer
        self.sees_local = sees_local
        self.graph_key = time.time_ns()
        for name in ("local_norms", "reduced_norms"):
            blank = ops.full((count,), _NEVER_WRITTEN, dtype=ms.float32)
            parameter = ms.Parameter(blank, name=f"stepwatch_{name}", requires_grad=False)
            self.__dict__[name] = parameter  # Unregistered, so that no checkpoint holds it.

    def construct(self, gradients: Any) -> Any:
        if self.sees_local:
            gradients = ops.depend(gradients, ops.assign(self.local_norms, norms(gradients)))
        gradients = self.reducer(gradients)
        return ops.depend(gradients, ops.assign(self.reduced_norms, norms(gradients)))

    def put_into(self, cell: Any, patches: Patches) -> None:
        patches.set(cell, "grad_reducer", self)
        # Force a recompile. A graph that was compiled earlier would run without the probe.
        patches.set(cell, _GRAPH_KEY, self.graph_key)


class MindSporeStatistics:
    """Reads the norms that the probe has stored, once the step is done."""

    pays_for_clipping = False
    edited_norm = None

    def __init__(self, cell: Any, probe: Probe, *, may_clip: bool) -> None:
        self.clip_norm = None if may_clip else math.inf
        self._probe = probe
        self._names = [each.name for each in cell.optimizer.parameters]
        # A cell with `scale_sense` unscales before it reduces. With `sens`, the optimizer unscales.
        self._scale = 1.0 if hasattr(cell, "scale_sense") else float(getattr(cell, "sens", 1))
        self._norm: Statistic | None = None
        self._has_run: bool | None = None

    def begin(self) -> None:
        self._norm = None

    def combine(self, sums: Sequence[float]) -> None:
        """Nothing to combine, since every rank has the full gradients."""

    def get(self, name: str) -> Statistic | None:
        if name not in _NAMES:
            raise ConfigError(unknown("statistic", name, _NAMES))
        self._norm = self._norm or self._read(self._probe.reduced_norms)
        return self._norm

    def local(self) -> Statistic | None:
        return self._read(self._probe.local_norms) if self._probe.sees_local else None

    def _read(self, written: Any) -> Statistic | None:
        if self._has_run is None:
            self._has_run = float(written[0]) != _NEVER_WRITTEN
            if not self._has_run:
                warn(
                    "gradient norms are not logged: the step did not call its grad_reducer, or it "
                    "runs in a jit function that was compiled before stepwatch was attached"
                )
        return statistic(self._names, written / self._scale) if self._has_run else None
