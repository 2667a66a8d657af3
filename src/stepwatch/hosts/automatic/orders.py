"""What `stepwatch run` tells the Python processes of its command, through their environment."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "STEPWATCH_RUN"
STARTUP = Path(__file__).with_name("startup")


class Orders(NamedTuple):
    config: str | None
    run_dir: str | None
    import_paths: list[str]
    """Where the classes that the configuration names may be."""
    marker: str
    """A file that is deleted once any process has found training."""

    @classmethod
    def given(cls) -> "Orders | None":
        text = os.environ.get(VARIABLE)
        return cls(**json.loads(text)) if text else None

    def environment(self) -> dict[str, str]:
        paths = filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths), VARIABLE: json.dumps(self._asdict())}

    def arguments(self, number: int) -> dict[str, Any]:
        """Return the arguments for `attach`. Each further training gets a folder of its own."""
        from stepwatch.config.planning import script_name

        suffix = f"-{number}" * (number > 1)
        if self.config:
            sys.path += [each for each in self.import_paths if each not in sys.path]
        run_dir = self.run_dir and self.run_dir + suffix
        return {"config": self.config, "run_dir": run_dir, "run_name": script_name() + suffix}

    def training_found(self) -> None:
        with contextlib.suppress(OSError):
            Path(self.marker).unlink()
