"""What `Watch` and the Hugging Face Trainer share about checkpoints in DeepSpeed's format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepwatch.checkpoint.resume import Resume
from stepwatch.checkpoint.save_job import SaveAbandoned
from stepwatch.utils.errors import CheckpointError, describe


def check_ranks(resume: Resume, world_size: int) -> None:
    if (saved := resume.manifest.world_size) != world_size:
        raise CheckpointError(
            f"{resume.location} has DeepSpeed's partitions for {saved} ranks, and this run has "
            f"{world_size}. Resume on {saved}, or convert it with DeepSpeed's ds_to_universal."
        )


@contextmanager
def saving(engine: Any) -> Iterator[None]:
    """DeepSpeed's save has barriers between its writes, so one that fails cannot be tried again."""
    try:
        yield
    except Exception as error:
        if engine.world_size == 1:
            raise
        raise SaveAbandoned(
            f"rank {engine.global_rank} could not save under DeepSpeed ({describe(error)}), and "
            "the other ranks wait for it. The earlier checkpoints are intact."
        ) from error


def load(engine: Any, folder: Path, **options: Any) -> None:
    # The Trainer leaves the frozen weights of a PEFT model out. The fingerprint covers them.
    loaded, _ = engine.load_checkpoint(str(folder), load_module_strict=False, **options)
    if loaded is None:
        raise CheckpointError(f"DeepSpeed found no checkpoint of its own in {folder}")


def for_rollback(engine: Any, resume: Resume) -> Callable[[], None] | None:
    """Return a function that loads the weights and the optimizer's state, on all ranks."""
    if resume.manifest.world_size != engine.world_size or not (resume.entry / "latest").exists():
        return None

    def restore() -> None:
        counts = {
            k: getattr(engine, k) for k in ("global_steps", "global_samples", "skipped_steps")
        }
        groups = engine.optimizer.param_groups
        settings = [{k: v for k, v in each.items() if k != "params"} for each in groups]
        load(engine, resume.entry, load_lr_scheduler_states=False)
        for name, count in counts.items():
            setattr(engine, name, count)
        for group, values in zip(engine.optimizer.param_groups, settings, strict=True):
            group.update(values)

    return restore
