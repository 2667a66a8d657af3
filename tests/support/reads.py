"""Counts the times that a tensor's values are read on the host."""

from torch.overrides import TorchFunctionMode

_READS = {"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__", "__format__"}


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in _READS
        return func(*args, **(kwargs or {}))
