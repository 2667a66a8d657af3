"""What differs when the script is a notebook."""

import os
import sys
from pathlib import Path
from typing import Any


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def notebook_name() -> str:
    """Jupyter's server and VS Code each tell the kernel its file. Other clients do not."""
    path = _shell().user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME", "")
    return Path(path).stem if path.endswith(".ipynb") else "notebook"


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
