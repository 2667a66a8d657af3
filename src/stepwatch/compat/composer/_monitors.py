"""stepwatch's monitors, which here also log Composer's keys."""

from collections import Counter
from typing import Any

from stepwatch.api.callback import read_only
from stepwatch.api.run import Run
from stepwatch.compat._old_keys import renamed, with_old_keys
from stepwatch.monitors import grad, lr, memory, speed
from stepwatch.monitors.mlperf import callback as mlperf
from stepwatch.monitors.mlperf.system import default_name
from stepwatch.utils.configurable import Count

_GRAD = renamed({"grad/norm": "grad_l2_norm/step"})
_SPEED = renamed({"speed/samples_per_s": "throughput/step", "time/train_s": "wall_clock_train"})
_MEMORY = renamed(
    {
        f"memory/{kind}_bytes": f"memory/{kind}_mem"
        for kind in ("allocated", "active", "inactive", "reserved")
    }
)


class GradMonitor(grad.GradMonitor):
    """A `GradMonitor` that also logs `grad_l2_norm/step` and `layer_grad_l2_norm/<parameter>`."""

    def on_step_end(self, run: Run) -> None:
        super().on_step_end(with_old_keys(run, _GRAD, grad_norm="layer_grad_l2_norm"))


class LRMonitor(lr.LRMonitor):
    """An `LRMonitor` that also logs `lr-<Optimizer>/group<i>`."""

    @read_only
    def on_before_update(self, run: Run) -> None:
        seen: Counter[str] = Counter()
        old_keys = []
        for optimizer in run.optimizers:
            seen[name := type(optimizer).__name__] += 1
            name += f"-{seen[name]}" * (seen[name] > 1)
            groups = len(getattr(optimizer, "param_groups", None) or [optimizer])
            old_keys += [f"lr-{name}/group{index}" for index in range(groups)]
        keys = {f"lr/group{index}": key for index, key in enumerate(old_keys)}
        super().on_before_update(with_old_keys(run, renamed(keys)))


class MemoryMonitor(memory.MemoryMonitor):
    """A `MemoryMonitor` that also logs Composer's keys, such as `memory/allocated_mem`."""

    def on_step_end(self, run: Run) -> None:
        super().on_step_end(with_old_keys(run, _MEMORY))


class SpeedMonitor(speed.SpeedMonitor):
    """A `SpeedMonitor` that also logs Composer's keys.

    They are `throughput/step`, `throughput/epoch` and `wall_clock_train`.
    """

    _epoch_began: tuple[int, float] = (0, 0.0)
    """The samples and the training seconds at the start of this epoch."""

    def on_start(self, run: Run) -> None:
        super().on_start(run)
        if not run.clock.step:
            self._epoch_began = 0, 0.0

    def on_step_end(self, run: Run) -> None:
        super().on_step_end(with_old_keys(run, _SPEED))

    def on_epoch_end(self, run: Run) -> None:
        (samples, seconds), now = self._epoch_began, (run.clock.samples or 0, self._train_s)
        self._epoch_began = now
        if now[0] > samples and now[1] > seconds:
            run.log({"throughput/epoch": (now[0] - samples) / (now[1] - seconds)})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "epoch_began": list(self._epoch_began)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._epoch_began = tuple(state.get("epoch_began", self._epoch_began))


class MLPerfCallback(mlperf.MLPerfCallback):
    """An `MLPerfCallback` with Composer's default system name and `host_processors_per_node`."""

    host_processors_per_node: Count | None = None
    """The number of CPUs per node, for the system description. If unset, they are counted."""

    def on_start(self, run: Run) -> None:
        self.system_name = self.system_name or default_name(run, "composer")
        if self.host_processors_per_node:
            self.system.setdefault("host_processors_per_node", str(self.host_processors_per_node))
        super().on_start(run)
