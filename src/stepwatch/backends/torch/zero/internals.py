"""The parts of DeepSpeed's two ZeRO optimizers that stepwatch depends on. Most are private."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from stepwatch.utils.patches import Patches

_NEEDED = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "check_grad_overflow", "_update_scale"),
    "DeepSpeedZeroOptimizer_Stage3": (
        "fp16_groups",
        "_loss_scale_update_and_overflow_cleanup",
        "_get_fp32_grad_state_partition",
        "_update_scale",
    ),
}


def why_unknown(engine: Any) -> str | None:
    """Return why stepwatch cannot see inside this engine's updates."""
    zero, kind = engine.optimizer, type(engine.optimizer).__name__
    if kind not in _NEEDED:
        return f"stepwatch knows DeepSpeed's ZeRO 1, 2 and 3, and this engine uses {kind}"
    if missing := [name for name in _NEEDED[kind] if not hasattr(zero, name)]:
        return f"this version of DeepSpeed has no {kind}.{missing[0]}; stepwatch knows 0.20"
    untested = {
        "model or sequence parallelism": engine.mpu is not None
        or engine.dp_world_size != engine.world_size,
        "a mixture of experts": engine.has_moe_layers,
        "NVMe offloading": getattr(zero, "swap_optimizer", False),
        "torch_autocast in fp16": getattr(zero, "torch_autocast_gradscaler", None) is not None,
        "Muon": "muon" in type(zero.optimizer).__name__.lower(),
        "ZenFlow": getattr(engine, "zenflow", False),
    }
    found = next((name for name, is_on in untested.items() if is_on), None)
    return found and f"stepwatch is not tested with {found} in DeepSpeed"


class Zero:
    """One face for the optimizer of stages 1 and 2, and for that of stage 3."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.optimizer = zero = engine.optimizer
        self.inner = zero.optimizer
        self.shards_weights: bool = engine.zero_optimization_partition_weights()
        self.trained: list[list[Tensor]] = [[] for _ in self.inner.param_groups]
        """The model's parameters in each group."""
        self.masters: list[list[Tensor]] = [[] for _ in self.inner.param_groups]
        """This rank's flat float32 partitions in each group, which the inner optimizer updates."""
        if self.shards_weights:
            for part, group in zero.sub_group_to_group_id.items():
                self.trained[group] += zero.fp16_groups[part]
                self.masters[group].append(zero.fp32_partitioned_groups_flat[part])
        else:
            self.trained = [list(each) for each in zero.bit16_groups]
            self.masters = [[each] for each in zero.single_partition_of_fp32_groups]

    @property
    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale)

    def gradient(self, parameter: Any) -> Tensor | None:
        """Return this rank's part of a reduced gradient, still scaled. Only just before a step."""
        found: Tensor | None
        if self.shards_weights:
            found, _ = self.optimizer._get_fp32_grad_state_partition(parameter, True)
        elif (mapping := parameter._hp_mapping) is None:
            return None
        else:
            found = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
        return None if found is None else found.reshape(-1)

    def master(self, parameter: Any) -> Tensor | None:
        """Return the same part of the weights that the inner optimizer updates."""
        found: Tensor | None = None
        if self.shards_weights:
            found, _ = self.optimizer._get_fp32_opt_state_partition(parameter, True)
        elif (mapping := parameter._hp_mapping) is not None:
            found = mapping.get_hp_fragment()
        return found

    @contextmanager
    def partitioned(self) -> Iterator[None]:
        """Free stage 3's gathered weights, and gather those that it keeps again. On all ranks."""
        if self.shards_weights:
            self.optimizer.checkpoint_event_prologue()
        yield
        if self.shards_weights:
            self.optimizer.checkpoint_event_epilogue()

    def skip(self, step: Callable[[], Any], *, lowers_scale: bool) -> None:
        """Have `step` drop the gradients as it does after an overflow."""
        zero, patches = self.optimizer, Patches()

        def overflow(*_: Any, **__: Any) -> bool:
            zero.overflow = True
            return True

        if self.shards_weights:
            patches.wrap(zero, "_overflow_check_and_loss_scale_update", overflow)
        else:
            patches.set(zero, "check_grad_overflow", True)
            patches.wrap(zero, "check_overflow", overflow)
        if not lowers_scale:
            patches.wrap(zero, "_update_scale", lambda *_, **__: None)
        try:
            step()
        finally:
            patches.undo()
        zero.overflow = False  # As in the other trainers, the scheduler steps after a skip.
