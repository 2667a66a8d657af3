"""Saves that a callback asks for, as Lightning's own checkpoint files."""

import itertools
from pathlib import Path
from typing import Any

from stepwatch.core.clock import Clock


class LightningCheckpoints:
    def __init__(self, trainer: Any, run_dir: Path, clock: Clock) -> None:
        self._trainer = trainer
        self._folder = run_dir / "checkpoints"
        self._clock = clock

    def save(self) -> None:
        stem = f"ep{self._clock.epoch}-ba{self._clock.step}"
        names = itertools.chain([stem], (f"{stem}-v{number}" for number in itertools.count(1)))
        paths = (self._folder / f"{name}.ckpt" for name in names)
        unused = next(path for path in paths if not path.exists())
        self._trainer.save_checkpoint(self._trainer.strategy.broadcast(unused))
