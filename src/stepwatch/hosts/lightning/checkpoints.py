"""Requested saves in a run with no saver, as Lightning's own checkpoint files."""

import itertools
from pathlib import Path
from typing import Any

from stepwatch.core.clock import Clock
from stepwatch.core.folder import layout


def save_natively(trainer: Any, run_dir: Path, clock: Clock) -> None:
    stem = f"ep{clock.epoch}-ba{clock.step}"
    names = itertools.chain([stem], (f"{stem}-v{number}" for number in itertools.count(1)))
    paths = (run_dir / layout.CHECKPOINTS / f"{name}.ckpt" for name in names)
    unused = next(path for path in paths if not path.exists())
    trainer.save_checkpoint(trainer.strategy.broadcast(unused))
