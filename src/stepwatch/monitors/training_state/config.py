"""MindFormers' `monitor_config`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import pydantic

from stepwatch.monitors.targets import ALL, Patterns
from stepwatch.utils.configurable import Configurable, Count, Positive

Output: TypeAlias = Literal["log", "tensorboard"]
_ShowMode: TypeAlias = Literal["all", "full", "statistics"]


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _only_one(value: Any) -> Any:
    """MindFormers' own default is a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def built_from_mapping(cls: type[Configurable]) -> pydantic.BeforeValidator:
    """Through the constructor, whose errors name the key. An empty value means the default."""

    def build(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return cls(**{str(key): item for key, item in value.items() if item is not None})

    return pydantic.BeforeValidator(build, json_schema_input_type=cls | None)


if TYPE_CHECKING:
    Format: TypeAlias = tuple[Output, ...]
else:
    Format = Annotated[
        tuple[Output, ...],
        pydantic.BeforeValidator(_as_list, json_schema_input_type=Output | list[Output] | None),
    ]


class StableRankConfig(Configurable):
    format: Format = ()
    step_interval: Count = 100
    target: Patterns = pydantic.Field(default_factory=lambda: [ALL])
    power_iteration_num: Count | None = None
    moe_show_mode: Annotated[
        _ShowMode,
        pydantic.BeforeValidator(_only_one, json_schema_input_type=_ShowMode | list[_ShowMode]),
    ] = "all"
    do_aggregation: bool = False
    """Sharded weights are always gathered."""


class StateConfig(Configurable):
    monitor_on: bool = True
    step_interval: Count | None = None
    target: Patterns = pydantic.Field(default_factory=lambda: [ALL])
    invert: bool = False
    print_struct: bool = False
    throughput_baseline: Positive | None = None
    local_norm_format: Format = ()
    device_local_norm_format: Format = ()
    local_loss_format: Format = ()
    optimizer_state_format: Format = ()
    weight_state_format: Format = ()
    update_ratio_format: Format = ()
    stable_rank_config: Annotated[StableRankConfig, built_from_mapping(StableRankConfig)] = (
        pydantic.Field(default_factory=StableRankConfig)
    )
    dump_path: str | None = None
    """Nothing is dumped."""
    device_local_loss_format: Format = ()
    max_attention_logit_format: Format = ()
    check_for_global_norm: bool = False
    global_norm_spike_threshold: Positive | None = None
    global_norm_spike_count_threshold: Count | None = None

    def outputs(self) -> dict[str, Format]:
        """Where each group of metrics goes, for those that are on."""
        linearity: Format = ("log", "tensorboard") if self.throughput_baseline else ()
        groups = {
            "local_norm": self.local_norm_format,
            "device_local_norm": self.device_local_norm_format,
            "local_loss": self.local_loss_format,
            "adam_m_norm": self.optimizer_state_format,
            "adam_v_norm": self.optimizer_state_format,
            "weight_norm": self.weight_state_format,
            "update_ratio": self.update_ratio_format,
            "weight_eigenvalue": self.stable_rank_config.format,
            "weight_stable_rank": self.stable_rank_config.format,
            "throughput_linearity": linearity,
        }
        return {group: where for group, where in groups.items() if where}

    def unserved(self) -> list[str]:
        advice = {
            "device_local_loss_format": "local_loss_format gives this rank's loss",
            "max_attention_logit_format": "it needs MindSpore's attention kernel",
            "check_for_global_norm": "SpikeGuard does that",
        }
        return [f"{key} has no effect: {why}" for key, why in advice.items() if getattr(self, key)]
