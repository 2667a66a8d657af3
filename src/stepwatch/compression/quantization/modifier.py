"""`QuantizationModifier`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

from stepwatch.api.run import Run
from stepwatch.compression.modifier import Modifier
from stepwatch.compression.quantization.recognition import is_really_quantized
from stepwatch.compression.targets import Targets, find_modules, layers_of
from stepwatch.utils.configurable import WHOLE
from stepwatch.utils.errors import ConfigError, describe
from stepwatch.utils.imports import require_extra

FILE = "quantized_model.pt"
_GROUP_SIZES = (128, 64, 32)


def _check_scheme(scheme: str) -> str:
    scheme = "W8A8" if scheme.upper() == "INT8" else scheme.upper()
    if not re.fullmatch(r"W[2-8]A(8|16)", scheme):
        raise ConfigError(
            f"expected weights of 2 to 8 bits and activations of 8 or 16, as in W8A8, W4A8 or "
            f"W4A16; got {scheme!r}"
        )
    return scheme


class QuantizationModifier(Modifier):
    """Trains linear layers with fake quantization, and converts them to integers when the run ends.

    The converted `state_dict` is written to `artifacts/quantized_model.pt`. Fake quantization stays
    on after `end`. This modifier needs `stepwatch[torchao]`.
    """

    stays_on = True

    targets: Targets = dataclasses.field(default="Linear", kw_only=True)
    """Where to quantize: one or more module names, classes, class names or `re:` patterns. The
    `nn.Linear` layers in these modules are quantized."""
    scheme: Annotated[str, pydantic.AfterValidator(_check_scheme)] = "W8A8"
    """The bits of the weights and activations, as in `W8A8` or `W4A16`. Weights take 2 to 8 bits,
    and are symmetric. `A8` quantizes activations per token, and `A16` leaves them unquantized."""
    group_size: Annotated[int, pydantic.Field(gt=1), WHOLE] | Literal["channel"] | None = None
    """How many inputs share one scale, or `channel` for one scale per output channel. If unset,
    8-bit weights use `channel`. Narrower weights use the largest of 128, 64 and 32 that divides the
    layer's inputs, or `channel` if none does."""
    in_place: bool = True
    """If true, the live model is converted when the run ends, and cannot be trained afterwards. The
    file in `artifacts/` is written either way."""

    def __post_init__(self) -> None:
        require_extra("torchao", "torchao")
        self._reset()

    def on_initialize(self, run: Run) -> None:
        from stepwatch.compression.quantization import layer

        modules = self._candidates(run)
        # Quantizing a head that is tied to the embedding would untie it, and break loading.
        tied = {
            id(each._parameters.get("weight"))
            for each in modules.values()
            if not layer.is_quantizable(each)
        }
        self._layers: dict[str, Any] = find_modules(
            modules,
            self.targets,
            self.ignore,
            accepts=lambda each: layer.is_quantizable(each) and id(each.weight) not in tied,
            what="plain nn.Linear with a weight of its own",
        )
        bits, quantizes_inputs = int(self.scheme[1]), self.scheme.endswith("A8")
        for name, module in self._layers.items():
            if is_really_quantized(module.weight):
                raise ConfigError(
                    f"{name} is already quantized, and cannot be trained. To continue training "
                    "after a run, set in_place=False on that run's QuantizationModifier."
                )
            size = self._group_size_for(name, module.in_features, bits)
            self._configs[name] = layer.make_config(bits, size, quantizes_inputs=quantizes_inputs)
        if self.targets == ["Linear"] and not self.ignore:
            self._warn_if_little_is_covered(run)

    def on_start(self, run: Run) -> None:
        self._switch(is_on=True)
        run.announce_model_change()

    def on_restore(self, run: Run, is_on: bool) -> None:
        self._switch(is_on=is_on)

    def on_finalize(self, run: Run) -> None:
        from stepwatch.compression.quantization.layer import quantized

        if not self._installed:
            return
        self._switch(is_on=False)
        layers = layers_of(run)
        layers.settle()
        obstacle = layers.why_not_replaceable
        replaces = self.in_place and not obstacle
        for name, module in self._layers.items():
            whole = layers.whole(module.weight)
            if replaces or run.rank == 0:
                self._converted[id(module)] = quantized(whole, self._configs[name])
            if replaces:
                module.weight = self._converted[id(module)]
        self._has_converted = True
        if replaces:
            layers.note_quantization(self._configs)
            run.warn(
                "the model now has integer weights. To continue training it, or to load "
                "checkpoints into it, set in_place=False on QuantizationModifier."
            )
        elif self.in_place:
            path = run.artifacts.folder / FILE
            run.warn(f"the live model keeps its float weights, since {obstacle}. See {path}")

    def on_close(self, run: Run) -> None:
        self._switch(is_on=False)
        self._reset()

    def _reset(self) -> None:
        self._layers = {}
        self._configs: dict[str, Any] = {}
        self._installed: list[Any] = []
        self._converted: dict[int, Any] = {}
        self._has_converted = False

    def _switch(self, *, is_on: bool) -> None:
        while self._installed and not is_on:
            self._installed.pop().remove()
        if is_on and not self._installed:
            from stepwatch.compression.quantization.layer import FakeQuantization

            for name, module in self._layers.items():
                self._installed.append(FakeQuantization(module, self._configs[name]))

    def _group_size_for(self, name: str, inputs: int, bits: int) -> int | None:
        if self.group_size is None and bits < 8:
            return next((size for size in _GROUP_SIZES if inputs % size == 0), None)
        if not isinstance(self.group_size, int):
            return None
        if inputs % self.group_size:
            raise ConfigError(
                f"the {inputs} inputs of {name} do not divide into groups of {self.group_size}"
            )
        return self.group_size

    def _warn_if_little_is_covered(self, run: Run) -> None:
        covered = sum(each.weight.numel() for each in self._layers.values())
        share = covered / sum(each.numel() for each in run.model.parameters())
        if share < 0.5:
            run.warn(
                f"QuantizationModifier covers only {share:.0%} of the parameters: it quantizes "
                "nn.Linear layers, but not convolutions, embeddings or Conv1D"
            )


def _quantizing(modifiers: Sequence[Modifier]) -> list[QuantizationModifier]:
    return [each for each in modifiers if isinstance(each, QuantizationModifier)]


def check_disjoint(modifiers: Sequence[Modifier]) -> None:
    seen: set[str] = set()
    for modifier in _quantizing(modifiers):
        if twice := sorted(seen & modifier._layers.keys()):
            raise ConfigError(f"two quantization schemes target {twice[0]}; ignore it in one")
        seen |= modifier._layers.keys()


def write_quantized_model(run: Run, modifiers: Sequence[Modifier]) -> None:
    """Write the full `state_dict` with the converted weights. Call it on all ranks."""
    import torch

    converting = [each for each in _quantizing(modifiers) if each._has_converted]
    if not converting:
        return
    layers = layers_of(run)
    by_module = {key: weight for each in converting for key, weight in each._converted.items()}
    converted = {
        f"{name}.weight".removeprefix("."): by_module[id(module)]
        for name, module in layers.modules().items()
        if id(module) in by_module
    }
    state = {}
    for key, value in layers.state().items():
        whole = layers.whole(value) if layers.is_sharded(value) else value
        if run.rank == 0:
            kept = converted.get(key, whole)
            state[key] = kept.detach().cpu() if isinstance(kept, torch.Tensor) else kept
    if run.rank:
        return
    try:
        with run.artifacts.creating(FILE) as path, path.open("wb") as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        # Raising would keep the user's own saving code from running.
        run.warn(f"{FILE} could not be written ({describe(error)}); save the model yourself")
