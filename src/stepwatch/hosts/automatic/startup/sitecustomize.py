"""Python imports this at its start, since `stepwatch run` puts this folder first on the path."""

import contextlib
import importlib
import sys
from pathlib import Path

sys.path[:] = [each for each in sys.path if each != str(Path(__file__).parent)]

with contextlib.suppress(ImportError):  # The command may also start other installations.
    importlib.import_module("stepwatch.hosts.automatic.discovery").install()

# Then run the one that this one hides. Python expects an entry in `sys.modules` afterwards.
_this = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError as error:
    sys.modules[__name__] = _this
    if error.name != __name__:
        raise
