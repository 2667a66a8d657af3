"""`MLPerfCallback`."""

import dataclasses
import json
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic

from stepwatch.api.callback import Callback
from stepwatch.api.metrics import never_appeared
from stepwatch.api.run import Run, report_missing_metric
from stepwatch.monitors.mlperf.result_log import ResultLog
from stepwatch.monitors.mlperf.system import AVAILABILITY, default_name, describe_system
from stepwatch.utils.configurable import WHOLE, Count, UserPath
from stepwatch.utils.errors import ConfigError, SubmissionExistsError, describe
from stepwatch.utils.files import atomic_write

FileName = Annotated[str, pydantic.Field(pattern=r"^[^/\\.][^/\\]*$")]
_LAST_WITH_RESNET = (4, 0, 0)


class MLPerfCallback(Callback):
    """Writes the result log and the system description of an MLPerf Training submission."""

    critical = True

    root_folder: UserPath
    """The submission's folder. `results/` and `systems/` are created in it."""
    index: Annotated[int, pydantic.Field(ge=0), WHOLE]
    """The number of this run in the submission, from 0. The log is `result_<index>.txt`, and an
    existing log is never overwritten."""
    benchmark: FileName = "resnet"
    """The benchmark's name in the ruleset."""
    target: float = 0.759
    """The score to reach. The first evaluation at or above it ends the log with `success`, and
    training continues. Any other ending is logged as `aborted`."""
    division: Literal["open", "closed"] = "open"
    """`open` or `closed`. The closed division also needs `hyperparameters`."""
    metric_name: str = "Accuracy"
    """The evaluation metric to compare with `target`. It is looked up as `eval/<name>`,
    `eval/val_<name>` or `eval/val/<name>`, ignoring case."""
    metric_label: str = "eval"
    """The evaluation set's name, if the trainer puts it before the metric's name. With a label
    other than `eval`, the score is `eval/<label>_<name>`, `eval/<label>/<name>` or
    `<label>/<name>`."""
    submitter: Annotated[str, pydantic.Field(min_length=1)] = "unnamed"
    """The name of the submitting organisation."""
    system_name: FileName | None = None
    """The system's name, which is also used in the paths. By default
    `<ranks>x<device>_stepwatch`."""
    status: Literal["onprem", "cloud", "preview", "research"] = "onprem"
    """The system's availability: `onprem`, `cloud`, `preview` or `research`."""
    cache_clear_cmd: str | list[str] | None = None
    """A command that clears the caches, as a string or a list of arguments. It runs once on each
    node, without a shell. If there is none, the log says that the caches were not cleared."""
    ruleset: Annotated[str, pydantic.Field(pattern=r"^[1-9]\d*\.\d+\.\d+$")] = "4.0.0"
    """The version of the MLPerf Training rules. 4.0.0 is the last one that has `resnet`."""
    train_samples: Count | None = None
    """The size of the training set. By default the first epoch's samples are counted, so set it if
    the run may end within its first epoch."""
    hyperparameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    """A mapping of further keys and values for the log, as the closed division requires. A `seed`
    here overrides the one that is read from torch."""
    system: dict[str, str] = dataclasses.field(default_factory=dict)
    """A mapping of fields for the system description. They override the detected values and those
    already in the file."""

    def __post_init__(self) -> None:
        self._version = tuple(map(int, self.ruleset.split(".")))
        if self.benchmark == "resnet" and self._version > _LAST_WITH_RESNET:
            raise ConfigError(f"ruleset {self.ruleset} has no resnet; 4.0.0 is the last that does")
        self._log: ResultLog | None = None
        self._is_active = self._is_timing = False

    def on_start(self, run: Run) -> None:
        if not run.is_training:
            return
        if run.clock.step:
            run.warn("a timed run cannot be resumed, so MLPerfCallback logs nothing")
            return
        self._name = self.system_name or default_name(run)
        nodes = len(set(run.ranks.gather(socket.gethostname()).values()))
        self._clear_caches(run)
        run.ranks.on_rank_zero(lambda: self._create_files(run, nodes))
        self._is_active = True
        self._epoch: int | None = None
        self._block: int | None = None
        self._score: float | None = None
        self._eval_keys: set[str] = set()
        self._written: set[str] = set()
        self._eval_samples: float | None = 0
        self._write("cache_clear", self.cache_clear_cmd is not None)
        self._write("init_start")
        submission = {"benchmark": self.benchmark, "division": self.division}
        submission |= {"org": self.submitter, "platform": self._name, "status": self.status}
        for key, value in submission.items():
            self._write(f"submission_{key}", value)
        torch = sys.modules.get("torch")
        seed = {"seed": torch.initial_seed()} if torch else {}
        for key, value in (seed | self.hyperparameters).items():
            self._write_once(key, value)
        self._write_once("train_samples", self.train_samples)

    def on_stage_start(self, run: Run) -> None:
        if self._is_active and run.stage == "train":
            run.ranks.barrier()  # The clock starts when every rank is ready.
            self._write("init_stop")
            self._write("run_start")
            self._is_timing = True
        elif self._is_timing and run.stage == "validation":
            self._score, self._eval_samples = None, 0
            self._write("eval_start", epoch_num=self._epoch_number(run))

    def on_epoch_start(self, run: Run) -> None:
        if self._is_timing:
            self._epoch = run.clock.epoch + 1
            self._write("epoch_start", epoch_num=self._epoch)

    def on_step_start(self, run: Run) -> None:
        if self._is_timing and self._block is None:
            self._block = run.clock.epoch + 1
            self._write("block_start", first_epoch_num=self._block, epoch_count=1)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        if self._is_timing and run.stage == "validation" and self._eval_samples is not None:
            samples = run.count(batch).samples
            self._eval_samples = None if samples is None else self._eval_samples + int(samples)

    def on_step_end(self, run: Run) -> None:
        if self._is_active:
            self._write_once("global_batch_size", run.update.samples)
            self._write_once("gradient_accumulation_steps", run.update.micro_batches)
            if run.clock.epoch:
                self._write_once("train_samples", run.clock.samples)

    def on_metrics(self, run: Run, step: int, metrics: Mapping[str, float]) -> None:
        if self._is_timing and run.stage == "validation":
            scores = {key.lower(): value for key, value in metrics.items()}
            self._eval_keys.update(key for key in metrics if key.startswith("eval/"))
            self._score = next((scores[k] for k in self._keys() if k in scores), self._score)

    def on_epoch_end(self, run: Run) -> None:
        if self._is_active:
            self._write_once("train_samples", run.clock.samples)
        if self._is_timing and self._epoch is not None:
            self._write("epoch_stop", epoch_num=self._epoch)

    def on_stage_end(self, run: Run) -> None:
        if not (self._is_timing and run.stage == "validation"):
            return
        counts = run.ranks.gather([self._eval_samples]).values()
        if all(count for (count,) in counts):
            replicas = run.world_size // run.ranks.data_parallel_size
            self._write_once("eval_samples", sum(count for (count,) in counts) // replicas)
        epoch = self._epoch_number(run)
        self._write("eval_stop", epoch_num=epoch)
        if self._score is not None:
            self._written.add("eval_accuracy")
            self._write("eval_accuracy", self._score, epoch_num=epoch)
        elif "eval_accuracy" not in self._written and self._eval_keys:
            fault = never_appeared(self, self._keys()[0], self._eval_keys) or ""
            if not run.clock.is_at_total:
                raise ConfigError(fault)
            report_missing_metric(run, self._keys()[0], fault)
        self._end_block()
        if self._score is not None and self._score >= self.target:
            self._stop("success")

    def on_close(self, run: Run) -> None:
        if not self._is_active:
            return
        if self._is_timing:
            self._end_block()
            self._stop("aborted")
        for key in sorted({"train_samples", "eval_samples", "eval_accuracy"} - self._written):
            run.warn(f"the MLPerf log has no {key}, which the compliance checker asks for")
        log, self._log, self._is_active = self._log, None, False
        for path in [log.path, self._system_file] if log else ():
            run.artifacts.upload(path, path.relative_to(self._root).as_posix())

    def _keys(self) -> list[str]:
        name, label = self.metric_name.lower(), self.metric_label.lower()
        prefixes = ["", "val_", "val/"] if label == "eval" else [f"{label}_", f"{label}/"]
        return [*(f"eval/{prefix}{name}" for prefix in prefixes), f"{label}/{name}"]

    def _epoch_number(self, run: Run) -> float:
        done = run.clock.epochs_done
        return run.clock.epoch if done is None or done == run.clock.epoch else done

    def _clear_caches(self, run: Run) -> None:
        command, failure = self.cache_clear_cmd, None
        if command is None:
            run.warn("the MLPerf log says that the caches were not cleared: set cache_clear_cmd")
            return
        if run.local_rank == 0:
            try:
                words = shlex.split(command) if isinstance(command, str) else command
                subprocess.run(words, check=True)
            except (OSError, ValueError, IndexError, subprocess.CalledProcessError) as error:
                failure = describe(error)
        if failures := run.ranks.gather(failure):
            raise ConfigError(f"cache_clear_cmd failed: {failures[min(failures)]}")

    def _create_files(self, run: Run, nodes: int) -> None:
        self._root = root = self.root_folder.absolute()
        result = root / "results" / self._name / self.benchmark / f"result_{self.index}.txt"
        self._system_file = root / "systems" / f"{self._name}.json"
        for path in (result, self._system_file):
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            result.touch(exist_ok=False)
        except FileExistsError:
            raise SubmissionExistsError(f"{result} exists; give this run another index") from None
        self._log = ResultLog(result)
        description = describe_system(run, nodes)
        if self._system_file.exists():  # It may have been filled in by hand since the last run.
            description |= json.loads(self._system_file.read_bytes())
        description |= {
            "submitter": self.submitter,
            "division": self.division,
            "status": AVAILABILITY[self.status] if self._version[0] >= 4 else self.status,
            "system_name": self._name,
            **self.system,
        }
        with atomic_write(self._system_file, writer=f"{self.benchmark}-{self.index}") as staged:
            staged.write_text(json.dumps(description, indent=2) + "\n")

    def _end_block(self) -> None:
        block, self._block = self._block, None
        if block is not None:
            self._write("block_stop", first_epoch_num=block)

    def _stop(self, status: str) -> None:
        self._write("run_stop", status=status)
        self._is_timing = False

    def _write_once(self, key: str, value: Any) -> None:
        if value is not None and key not in self._written:
            self._written.add(key)
            self._write(key, value)

    def _write(self, key: str, value: Any = None, **metadata: Any) -> None:
        if self._log:
            self._log.write(key, value, **metadata)
