"""A child process would spend a quarter of its time collecting garbage, in imports and at exit."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
