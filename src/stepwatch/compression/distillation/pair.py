"""A student and its teacher, run on the same inputs."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stepwatch.utils.errors import ConfigError, describe
from stepwatch.utils.patches import Transient

LOGITS = ""
_HINT = "If the step calls a part of the model, give that part's name as student=."


class _Call(NamedTuple):
    args: Any
    kwargs: dict[str, Any]
    is_training: bool
    outputs: dict[str, list[Any]]


class Recorder:
    """Records the outputs of some modules. The name `LOGITS` stands for the model itself."""

    def __init__(self, modules: Mapping[str, nn.Module], hooks: ExitStack, *, grad: bool) -> None:
        self.is_on = False
        self.outputs: dict[str, list[Any]] = {name: [] for name in modules}
        self._grad = grad
        for name, module in modules.items():
            hook = Transient(functools.partial(self._keep, name))
            hooks.enter_context(module.register_forward_hook(hook))

    def is_recording(self) -> bool:
        if not self.is_on or torch.is_grad_enabled() != self._grad:
            return False
        # Activation checkpointing calls the modules again during backward.
        return torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1

    def clear(self) -> None:
        self.outputs = {name: [] for name in self.outputs}

    def _keep(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self.is_recording():
            tensor = _main_tensor(output)
            # Clone, because the next layer may change this output in place.
            self.outputs[name].append(tensor if tensor is None or not name else tensor.clone())


class StudentTeacher:
    """Records the student's calls, and replays them on the teacher.

    Compiled code does not notice new hooks. So the hooks are installed once, up front, and the
    `torch.compile` cache is reset.
    """

    def __init__(
        self,
        student: Mapping[str, nn.Module],
        teacher: Mapping[str, nn.Module],
        layers: Sequence[tuple[str, str]],
    ) -> None:
        self.student, self._teacher, self._layers = student[""], teacher[""], layers
        self._calls: list[_Call] = []
        self._is_in_call = False
        self._hooks = ExitStack()
        self._outputs = Recorder({n: student[n] for n, _ in layers}, self._hooks, grad=True)
        self._targets = Recorder({n: teacher[n] for _, n in layers}, self._hooks, grad=False)
        self._hooks.enter_context(
            self.student.register_forward_pre_hook(Transient(self._on_call), with_kwargs=True)
        )
        self._hooks.enter_context(self.student.register_forward_hook(Transient(self._on_return)))
        for module in self._teacher.modules():
            self._hooks.callback(setattr, module, "training", module.training)
        if "torch._dynamo" in sys.modules:
            torch.compiler.reset()

    def switch(self, is_on: bool) -> None:
        self._outputs.is_on = is_on
        self.clear()

    def clear(self) -> None:
        self._calls.clear()
        self._is_in_call = False
        self._outputs.clear()

    def close(self) -> None:
        self._hooks.close()

    def outputs(self) -> Iterator[tuple[str, Tensor, Tensor, dict[str, Any]]]:
        """Yield a name, both outputs and the inputs, for each student call and each layer."""
        if not self._calls:
            raise ConfigError(f"the student was not called for this loss. {_HINT}")
        # Never train on an evaluation that ran without `no_grad`.
        calls = [each for each in self._calls if each.is_training] or self._calls
        for args, kwargs, _, outputs in calls:
            self._run_teacher(args, kwargs)
            inputs = self._by_name(args) | kwargs
            for name, teachers in self._layers:
                targets = self._targets.outputs[teachers]
                outs = outputs[name][: len(targets)]
                _check_comparable(name, outs, targets)
                yield from ((name, a, b, inputs) for a, b in zip(outs, targets, strict=True))
            self._targets.clear()
        self.clear()

    def _on_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._outputs.is_recording():
            # A wrapper for DDP or FSDP may make a whole step one call, with the real ones inside.
            if self._is_in_call:
                self._calls.pop()
            self._is_in_call = True
            self._outputs.clear()
            self._calls.append(_Call(args, dict(kwargs), module.training, self._outputs.outputs))

    def _on_return(self, module: nn.Module, args: Any, output: Any) -> None:
        self._is_in_call = False

    def _run_teacher(self, args: Any, kwargs: Any) -> None:
        """Run the teacher in its own dtype without autocast, so that all trainers agree."""
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        first = next(self._teacher.parameters(), None)
        device = next(self.student.parameters()).device
        if first is not None and first.device.type == "cpu" and device.type != "cpu":
            first = next(self._teacher.to(device).parameters())
        if first is not None and tensors:
            args, kwargs = tree_map_only(Tensor, functools.partial(_like, first), (args, kwargs))
        if self._teacher.training:
            self._teacher.eval()
        self._targets.is_on = True
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                self._teacher(*args, **kwargs)
        except (TypeError, NotImplementedError) as error:
            raise ConfigError(
                f"the teacher does not take the student's arguments ({describe(error)}). {_HINT}"
            ) from error
        finally:
            self._targets.is_on = False

    def _by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        if not args:
            return {}
        names = list(inspect.signature(type(self.student).forward).parameters)[1:]
        named = dict(zip(names, args, strict=False))
        return {**args[0], **named} if isinstance(args[0], Mapping) else named


def _like(parameter: Tensor, tensor: Tensor) -> Tensor:
    casts = tensor.is_floating_point() and parameter.is_floating_point()
    return tensor.to(parameter.device, parameter.dtype if casts else tensor.dtype)


def _main_tensor(output: Any) -> Tensor | None:
    """Return the logits, or else the first float tensor that is not a scalar such as the loss."""
    if isinstance(output, Tensor):
        return output if output.dim() else None
    if isinstance(output, Mapping):
        output = [output.get("logits"), *output.values()]
    elif not isinstance(output, list | tuple):
        output = [getattr(output, "logits", None)]
    for each in output:
        if isinstance(each, Tensor) and each.dim() and each.is_floating_point():
            return each
    return None


def _check_comparable(name: str, outs: Sequence[Any], targets: Sequence[Any]) -> None:
    what = name or "the model"
    if not targets or len(outs) < len(targets):
        raise ConfigError(
            f"{what} was not called in both student and teacher. With activation checkpointing, "
            "set use_reentrant=False."
        )
    for student, teacher in zip(outs, targets, strict=True):
        if student is None or teacher is None:
            raise ConfigError(f"{what} returns no logits; set targets to a layer that does")
        if student.shape != teacher.shape:
            raise ConfigError(
                f"the output of {what} has shape {tuple(student.shape)} in the student and "
                f"{tuple(teacher.shape)} in the teacher"
            )
