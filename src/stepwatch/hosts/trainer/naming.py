"""Where a requested save goes in a run with no saver."""

import itertools
from pathlib import Path

from stepwatch.core.clock import Clock
from stepwatch.core.folder import layout


def unused_name(run_dir: Path, clock: Clock, suffix: str) -> Path:
    stem = f"ep{clock.epoch}-ba{clock.step}"
    names = itertools.chain([stem], (f"{stem}-v{number}" for number in itertools.count(1)))
    paths = (run_dir / layout.CHECKPOINTS / f"{name}{suffix}" for name in names)
    return next(path for path in paths if not path.exists())
