"""Requested saves in a run with no saver, as Lightning's own checkpoint files."""

from pathlib import Path
from typing import Any

from stepwatch.core.clock import Clock
from stepwatch.hosts.trainer.naming import unused_name


def save_natively(trainer: Any, run_dir: Path, clock: Clock) -> None:
    unused = unused_name(run_dir, clock, ".ckpt")
    trainer.save_checkpoint(trainer.strategy.broadcast(unused))
