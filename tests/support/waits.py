"""Treats the CPU as a device that runs behind, and notes each time that stepwatch waits for it."""

import sys
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from stepwatch.backends.torch import arrays, device_skip

_READS = {"item", "tolist", "cpu", "numpy", "equal", "allclose", "nonzero", "new_tensor"}
_READS |= {"__float__", "__int__", "__bool__", "__format__", "__index__"}


class Waits(TorchFunctionMode):
    """Every torch call is queued work. A wait counts if it is for work that was not yet done.

    That covers reads, events, and blocking copies to the device, from a list or as a list index.
    Only a tensor that was made with `device="cpu"` counts as being on the CPU.

    Attributes:
        step: The step in progress.
        seen: For each wait, its step and the step of the work that it was for.
    """

    def __init__(self):
        super().__init__()
        self.step, self.seen = 0, []
        self._queued = self._done = 0
        self._is_copying = False

    def for_own_work(self, step):
        return self.seen.count((step, step))

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        given = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        is_on_cpu = (
            all("on_cpu" in vars(e) for e in given) if given else kwargs.get("device") == "cpu"
        )
        if is_on_cpu and isinstance(result, torch.Tensor):
            result.on_cpu = True
        if is_on_cpu or self._is_copying:
            return result
        self._queued += 1
        uploads = name == "tensor" or (name.endswith("etitem__") and isinstance(args[1], list))
        if (name in _READS or uploads) and _is_stepwatchs(sys._getframe(1)):
            self._wait(self._queued, self.step)
        return result

    def start_copy(self, tensors):
        event = self._queued, self.step

        def wait():
            self._wait(*event)
            with mock.patch.object(self, "_is_copying", True):
                return [number for each in tensors for number in each.tolist()]

        return wait

    def _wait(self, place, step):
        if place > self._done:
            self._done = place
            self.seen.append((self.step, step))


def _is_stepwatchs(frame):
    while frame.f_globals["__name__"] in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith("stepwatch.")


@contextmanager
def running_ahead(is_on=True):
    """Make stepwatch take the path that it takes on a GPU, or without `is_on` one that waits."""
    with (
        mock.patch.object(device_skip, "runs_ahead", lambda _: is_on),
        mock.patch.object(arrays, "reads_at_once", lambda _: False),
    ):
        yield


@contextmanager
def counted():
    from stepwatch.engine.engine import Engine

    waits, start_batch = Waits(), Engine.start_batch

    def noting(engine, *args, **kwargs):
        waits.step = engine.clock.step + 1
        start_batch(engine, *args, **kwargs)

    with (
        mock.patch.object(arrays, "_start_copy", waits.start_copy),
        mock.patch.object(Engine, "start_batch", noting),
        waits,
    ):
        yield waits
