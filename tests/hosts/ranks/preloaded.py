"""What every launched rank starts with."""

import gc
import importlib

from tests.support.hosts import HOSTS, WAYS

for module in ("torch.distributed.checkpoint", "stepwatch.hosts.loop.watch"):
    importlib.import_module(module)
list(HOSTS.values()), list(WAYS.values())
gc.freeze()
