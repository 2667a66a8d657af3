"""neuralops' callbacks for the Hugging Face Trainer."""

import os
from collections.abc import Mapping
from pathlib import Path

from stepwatch.api.arrays import Scalar
from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.api.schedules import Every
from stepwatch.checkpoint.preemption import Preemption
from stepwatch.compat._old_keys import renamed, with_old_keys
from stepwatch.compression.low_rank import LowRankMonitor
from stepwatch.monitors.grad import GradMonitor
from stepwatch.monitors.memory import MemoryMonitor

__all__ = [
    "GradientNormCallback",
    "MemoryCallback",
    "PreemptionCallback",
    "SVDAttentionCallback",
    "TimeCallback",
]

_SHARED_FLAGS = "/tmp/preempt_flags"
_MIB = 2**20
_CUDA_MEMORY = {
    "memory/allocated_bytes": "gpu_memory_allocated",
    "memory/reserved_bytes": "gpu_memory_reserved",
}
_MPS_MEMORY = {"memory/allocated_bytes": "mps_memory"}


class GradientNormCallback(GradMonitor):
    """A `GradMonitor` that also prints the gradient norm, on rank 0.

    Args:
        log_every_n_steps: The number of steps between two printed lines.
    """

    def __init__(self, log_every_n_steps: int = 100) -> None:
        super().__init__()
        self.log_every_n_steps = Every(log_every_n_steps).interval.amount

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if run.rank == 0 and step % self.log_every_n_steps == 0 and "grad/norm" in metrics:
            print(f"Step {step}: grad norm = {metrics['grad/norm']:.4f}", flush=True)


class MemoryCallback(MemoryMonitor):
    """A `MemoryMonitor` that also logs the device's memory in MiB, under neuralops' keys.

    The keys are `gpu_memory_allocated` and `gpu_memory_reserved`, or `mps_memory` on MPS.
    """

    def __init__(self) -> None:
        super().__init__()

    def on_step_end(self, run: Run) -> None:
        keys = _MPS_MEMORY if run.host.device.name == "mps" else _CUDA_MEMORY
        super().on_step_end(with_old_keys(run, renamed(keys, _MIB)))


class TimeCallback(Callback):
    """Logs the run's wall time in seconds, over all launches, as `elapsed_time`."""

    def on_step_end(self, run: Run) -> None:
        run.log({"elapsed_time": run.clock.elapsed_s}, reduce="none")


class PreemptionCallback(Preemption):
    """A `Preemption` that saves and then returns from training, instead of exiting the process.

    Args:
        preempt_flag_dir: The folder to watch for a flag file named after the job. In the default
            folder, a flag counts only if you or root own it.
        job_id: The name of the flag file. With `None`, it is Slurm's job ID. If there is neither,
            the callback warns and reacts only to signals.
    """

    def __init__(
        self,
        preempt_flag_dir: str | os.PathLike[str] = _SHARED_FLAGS,
        job_id: int | str | None = None,
    ) -> None:
        super().__init__(flag_dir=Path(preempt_flag_dir), job_id=job_id, exit_code=None)
        self.preempt_flag_dir = preempt_flag_dir

    def on_start(self, run: Run) -> None:
        has_job = self.job_id is not None or "SLURM_JOB_ID" in os.environ
        self.flag_dir = Path(self.preempt_flag_dir) if has_job else None
        if not has_job:
            run.warn("PreemptionCallback has no job_id, so it ignores flag files; signals work")
        super().on_start(run)

    def _is_flag(self, status: os.stat_result) -> bool:
        """Ignore other users' files in the default folder, which anyone can write to."""
        return self.flag_dir != Path(_SHARED_FLAGS) or status.st_uid in (0, os.getuid())


class SVDAttentionCallback(LowRankMonitor):
    """A `LowRankMonitor` that repeats `svd_layers` and `compression_ratio` on every step.

    The two keys therefore appear in every log, whatever the trainer's logging interval.

    Args:
        log_attention_stats: If false, nothing is measured or logged.
    """

    def __init__(self, log_attention_stats: bool = True) -> None:
        super().__init__()
        self.log_attention_stats = log_attention_stats
        self._latest: dict[str, Scalar] = {}

    def on_step_end(self, run: Run) -> None:
        if self.log_attention_stats:
            super().on_step_end(with_old_keys(run, self._remember))
            run.log(self._latest, reduce="none")

    def _remember(self, metrics: Mapping[str, Scalar]) -> dict[str, Scalar]:
        self._latest = {key: metrics[key] for key in ("svd_layers", "compression_ratio")}
        return {}
