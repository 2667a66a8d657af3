"""The settings of `TrainingStateMonitor`, which follow MindFormers' `monitor_config`."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

import pydantic

from stepwatch.monitors.targets import ALL, Patterns
from stepwatch.utils.configurable import Configurable, Count, Positive

Output: TypeAlias = Literal["log", "tensorboard"]
_ShowMode: TypeAlias = Literal["all", "full", "statistics"]


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _unwrap_list(value: Any) -> Any:
    """Unwrap a list of one item, because MindFormers' own default is such a list."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def built_from_mapping(cls: type[Configurable]) -> pydantic.BeforeValidator:
    """Build `cls` by its constructor, so that errors name the key. `None` means the default."""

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
    """The `stable_rank_config` section of `TrainingStateMonitor`'s `config`.

    For each weight matrix, `weight_eigenvalue/<parameter>` is the largest singular value squared,
    and `weight_stable_rank/<parameter>` is the squared Frobenius norm divided by that.
    """

    format: Format = ()
    """Where to send the two metrics: `log`, `tensorboard` or a list of both. By default they are
    not measured."""
    step_interval: Count = 100
    """The number of steps between measurements of the stable rank."""
    target: Patterns = dataclasses.field(default_factory=lambda: [ALL])
    """The weights to measure: one or more regular expressions to search for in their names, or `*`
    for all. The outer `target` and `invert` do not apply here."""
    power_iteration_num: Count | None = None
    """The number of power iterations for a faster estimate. By default the values are exact."""
    moe_show_mode: Annotated[
        _ShowMode,
        pydantic.BeforeValidator(_unwrap_list, json_schema_input_type=_ShowMode | list[_ShowMode]),
    ] = "all"
    """What to log for a stack of experts: `full` for each expert's value, `statistics` for their
    maximum, minimum and mean, or `all` for both."""
    do_aggregation: bool = False
    """Ignored, but accepted so that MindFormers configurations load. Sharded weights are always
    gathered."""


class StateConfig(Configurable):
    """The `config` of `TrainingStateMonitor`, with the keys of MindFormers' `monitor_config`.

    Each `*_format` key turns on a group of metrics. `log` prints them to standard output, and
    `tensorboard` sends them to the `TensorBoard` sink and the trainer's loggers. The run folder
    gets them in either case.
    """

    monitor_on: bool = True
    """If false, nothing is measured, whatever the other keys say."""
    step_interval: Count | None = None
    """The number of steps between measurements. If set, it overrides `per_print_times`."""
    target: Patterns = dataclasses.field(default_factory=lambda: [ALL])
    """The parameters to measure: one or more regular expressions to search for in their names, or
    `*` for all."""
    invert: bool = False
    """If true, measure the parameters that `target` does not match."""
    print_struct: bool = False
    """If true, print the names of the trainable parameters and stop before the first step."""
    throughput_baseline: Positive | None = None
    """A reference throughput, in samples per second per device. If set, the step's throughput
    divided by it goes to both outputs as `throughput_linearity`."""
    local_norm_format: Format = ()
    """Where to send `local_norm/<parameter>`, the norm of this rank's gradient before reduction:
    `log`, `tensorboard` or a list of both. By default it is not measured."""
    device_local_norm_format: Format = ()
    """Where to send `device_local_norm`, the norm of all this rank's gradients before reduction:
    `log`, `tensorboard` or a list of both. By default it is not measured."""
    local_loss_format: Format = ()
    """Where to send `local_loss`, this rank's loss for the step: `log`, `tensorboard` or a list of
    both. By default it is not measured."""
    optimizer_state_format: Format = ()
    """Where to send `adam_m_norm/<parameter>` and `adam_v_norm/<parameter>`, the norms of Adam's
    moments: `log`, `tensorboard` or a list of both. By default they are not measured."""
    weight_state_format: Format = ()
    """Where to send `weight_norm`, one norm over all targeted trainable weights: `log`,
    `tensorboard` or a list of both. By default it is not measured."""
    update_ratio_format: Format = ()
    """Where to send `update_ratio/<parameter>`, the norm of the update divided by the norm of the
    weight before it: `log`, `tensorboard` or a list of both. By default it is not measured."""
    stable_rank_config: Annotated[StableRankConfig, built_from_mapping(StableRankConfig)] = (
        dataclasses.field(default_factory=StableRankConfig)
    )
    """The settings for the stable rank of weight matrices: a mapping with the keys of
    `StableRankConfig`."""
    dump_path: str | None = None
    """Ignored, but accepted so that MindFormers configurations load. stepwatch needs no dump
    files."""
    device_local_loss_format: Format = ()
    """Has no effect, and setting it logs a warning. Use `local_loss_format`."""
    max_attention_logit_format: Format = ()
    """Has no effect, and setting it logs a warning. The metric needs MindSpore's attention
    kernel."""
    check_for_global_norm: bool = False
    """Has no effect, and setting it logs a warning. Use `SpikeGuard`."""
    global_norm_spike_threshold: Positive | None = None
    """Ignored, but accepted so that MindFormers configurations load. Use `SpikeGuard`."""
    global_norm_spike_count_threshold: Count | None = None
    """Ignored, but accepted so that MindFormers configurations load. Use `SpikeGuard`."""

    def outputs(self) -> dict[str, Format]:
        """Return the outputs of each group of metrics that is turned on."""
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

    def warnings(self) -> list[str]:
        """Return a warning for each key that is set but has no effect."""
        advice = {
            "device_local_loss_format": "use local_loss_format for this rank's loss",
            "max_attention_logit_format": "it needs MindSpore's attention kernel",
            "check_for_global_norm": "use SpikeGuard to catch spikes in the gradient norm",
        }
        return [f"{key} has no effect: {why}" for key, why in advice.items() if getattr(self, key)]
