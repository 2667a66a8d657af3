"""The `Probe` of a torch model."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwatch.api.probe import Module, Weight, WeightSample
from stepwatch.backends.torch import weights, wrappers
from stepwatch.backends.torch.norms import mixed_norms
from stepwatch.backends.torch.state import digests
from stepwatch.engine.counting import has_enough_values
from stepwatch.utils.patches import Transient, hide_transients

_LISTS = (nn.ModuleList, nn.ModuleDict)
_SENTINELS = 4


class TorchProbe:
    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], *, is_known: bool
    ) -> None:
        """`is_known` is false for a layout whose replicas and shards stepwatch cannot tell."""
        self._model = model
        self._optimizers = optimizers
        self._is_known = is_known
        self._hooks: list[ExitStack] = []

    def release(self) -> None:
        while self._hooks:
            self._hooks.pop().close()

    @property
    def reduces_gradients(self) -> bool:
        modules = self._model.modules()
        return any(wrappers.is_ddp(each) or wrappers.is_fsdp2(each) for each in modules)

    def weights(self) -> dict[str, Weight]:
        groups = {each: index for index, group in enumerate(self._groups()) for each in group}
        return {
            name: Weight(
                weights.local(each).numel(),
                str(each.dtype).removeprefix("torch."),
                each.dim() > 1,
                groups.get(each),
                each.grad is not None,
            )
            for name, each in self.trainable().items()
        }

    def count_foreign_parameters(self) -> int:
        own = set(self._model.parameters())
        return sum(each not in own for group in self._groups() for each in group)

    @torch.no_grad()
    def sample_weights(self, names: Collection[str]) -> dict[str, WeightSample]:
        by_device: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for name, each in self._readable(set(names)).items():
            values, grad = digests.sampled(weights.local(each)), weights.local(each.grad)
            if grad is not None and grad.shape == weights.local(each).shape and _is_readable(grad):
                pair = [values, digests.sampled(grad).to(values)]
            else:
                pair = [values, torch.zeros_like(values)]
            by_device[values.device][name] = torch.stack(pair)
        samples = {}
        for pairs in by_device.values():  # One copy for each device.
            joined = torch.cat(list(pairs.values()), dim=1).cpu().double().numpy()
            start = 0
            for name, pair_of in pairs.items():
                samples[name] = WeightSample(
                    *joined[:, start : (start := start + pair_of.shape[1])]
                )
        return samples

    @torch.no_grad()
    def nonfinite_weights(self) -> list[str]:
        readable = self._readable()
        pieces = [weights.local(each) for each in readable.values()]
        # A norm is quick to take, but it can overflow although every element is finite.
        norms = mixed_norms(pieces).tolist() if pieces else []
        return [
            name
            for name, piece, norm in zip(readable, pieces, norms, strict=True)
            if not (math.isfinite(norm) or weights.is_finite(piece))
        ]

    @torch.no_grad()
    def replica_checksums(self) -> dict[str, tuple[str, str]]:
        if not self._is_known:
            return {}
        groups: dict[Tensor, str | None] = {}
        ddp: Any
        for ddp in filter(wrappers.is_ddp, self._model.modules()):
            first = str(dist.get_global_rank(ddp.process_group, 0))
            for name, each in ddp.module.named_parameters():
                groups[each] = None if name in ddp.parameters_to_ignore else first
        labels = {
            name: _shard_label(each) if wrappers.is_dtensor(each) else groups.get(each, "")
            for name, each in self.trainable().items()
            # Beside a DDP, a parameter that it does not cover is the rank's own.
            if each in groups or not groups
        }
        return {
            name: (label, digests.replica_checksum(weights.local(each)))
            for name, each in self.trainable().items()
            if (label := labels.get(name)) is not None
        }

    def batch_checksum(self, batch: Any) -> Tensor | None:
        return digests.batch_checksum(batch) if has_enough_values(batch) else None

    def modules(self) -> dict[str, Module]:
        return {
            name: Module(each.training, _depends_on_mode(each), isinstance(each, _LISTS))
            for name, each in wrappers.named_modules(self._model)
        }

    def watch_calls(
        self, listener: Callable[[str, bool], None], names: Collection[str] | None = None
    ) -> Callable[[], None]:
        def hook(name: str, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                listener(name, torch.is_grad_enabled())

        if names is None:
            modules = dict(_outermost(self._model))
        elif any(map(wrappers.is_compiled, self._model.modules())):
            modules = {}
        else:
            modules = {k: v for k, v in wrappers.named_modules(self._model) if k in names}
        # A compiled function may call the model, and every change of a hook would recompile it.
        if wrappers.compiled_graphs():
            modules = {name: each for name, each in modules.items() if _is_outside_graph(each)}
        hooks, graphs = ExitStack(), wrappers.compiled_graphs()
        self._hooks.append(hooks)
        for name, module in modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.callback(hide_transients(module._forward_pre_hooks))
                handle = module.register_forward_pre_hook(Transient(partial(hook, name)))
                hooks.enter_context(handle)

        def stop() -> None:
            nonlocal listener
            listener = _ignore
            if wrappers.compiled_graphs() == graphs or all(
                map(_is_outside_graph, modules.values())
            ):
                self._remove(hooks)

        return stop

    def watch_clearing(self) -> Callable[[], bool | None]:
        with_gradient = [each for each in self.trainable().values() if each.grad is not None]
        optimized = {each for group in self._groups() for each in group}
        sentinels = [each for each in with_gradient if each in optimized or not optimized]
        if not sentinels:
            return lambda: True
        found: dict[int, list[Tensor | bool]] = defaultdict(list)

        def look(index: int, _: Tensor) -> None:
            grad = sentinels[index].grad
            found[index].append(grad is None or not _is_readable(grad) or ~grad.any())

        # Some loops clear the gradients after the forward pass, so look as late as possible.
        hooks = ExitStack()
        self._hooks.append(hooks)
        for index in range(0, len(sentinels), len(sentinels) // _SENTINELS + 1):
            hook = torch.utils.hooks.unserializable_hook(partial(look, index))
            if sentinels[index]._backward_hooks is None:
                hooks.callback(_drop_empty_hook_table, sentinels[index])
            hooks.enter_context(sentinels[index].register_hook(hook))

        def was_cleared() -> bool | None:
            self._remove(hooks)
            return any(any(map(bool, each)) for each in found.values()) if found else None

        return was_cleared

    def _remove(self, hooks: ExitStack) -> None:
        hooks.close()
        self._hooks = [each for each in self._hooks if each is not hooks]

    def _groups(self) -> list[list[Tensor]]:
        return [group["params"] for each in self._optimizers for group in each.param_groups]

    def trainable(self) -> dict[str, Tensor]:
        weights.reshard(self._model)
        first_names: dict[Tensor, str] = {}
        for name, each in wrappers.named_parameters(self._model):
            if each.requires_grad and digests.has_values(each):
                first_names.setdefault(each, name)
        return {name: each for each, name in first_names.items()}

    def _readable(self, names: Collection[str] | None = None) -> dict[str, Tensor]:
        chosen = {k: each for k, each in self.trainable().items() if names is None or k in names}
        return {name: each for name, each in chosen.items() if _is_readable(each)}


def _ignore(name: str, has_gradients: bool) -> None:
    pass


def _drop_empty_hook_table(parameter: Tensor) -> None:
    """Autograd would enter Python for it in every backward pass."""
    if not parameter._backward_hooks:
        parameter._backward_hooks = None


def _is_readable(tensor: Tensor) -> bool:
    piece = weights.local(tensor)
    is_float = piece.is_floating_point() and piece.dtype.itemsize > 1
    # FSDP1 frees the memory of parameters that keep their shapes.
    return is_float and digests.is_plain(piece) and piece.untyped_storage().nbytes() > 0


def _shard_label(parameter: Any) -> str | None:
    """Return which shard this rank has, or `None` if no other rank has the same."""
    mesh, placements = parameter.device_mesh, parameter.placements
    sizes = zip(mesh.shape, placements, strict=True)
    if not any(size > 1 and placement.is_replicate() for size, placement in sizes):
        return None
    places = zip(mesh.get_coordinate(), placements, strict=True)
    return str([int(mesh.mesh.min()), *(at for at, each in places if not each.is_replicate())])


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return module.track_running_stats
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and module.dropout > 0


def _is_outside_graph(module: nn.Module) -> bool:
    """Whether this is the wrapper that `torch.compile` returns, or a wrapper around that."""
    return any(map(wrappers.is_compiled, wrappers.layers(module)))


def _outermost(model: nn.Module, name: str = "", depth: int = 1) -> Iterator[tuple[str, nn.Module]]:
    """Yield the model and its children, which a loop may call directly. Stop at compiled code."""
    if _is_outside_graph(model):
        if not wrappers.is_compiled_in_place(model):
            yield name, model
        return
    model = wrappers.unwrap(model)
    if not isinstance(model, _LISTS):
        yield name, model
    # torch's transformer layers leave their fast path if a child has a hook.
    if depth or isinstance(model, _LISTS):
        for key, child in model.named_children():
            if not isinstance(child, nn.TransformerEncoderLayer):
                yield from _outermost(child, f"{name}.{key}" if name else key, 0)
