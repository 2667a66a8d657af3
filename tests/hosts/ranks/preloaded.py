"""What every launched rank starts with."""

import gc
import importlib

from tests.support.hosts import HOSTS

for module in ("torch.distributed.checkpoint", "stepwatch.hosts.loop.watch"):
    importlib.import_module(module)
list(HOSTS.values())
gc.freeze()
