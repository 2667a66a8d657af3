"""`ActivationMonitor`: the magnitude of each module's output."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from stepwatch.api.callback import read_only
from stepwatch.api.inspection import ActivationProbe
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.monitors.forward_watcher import ForwardWatcher
from stepwatch.monitors.targets import ALL, Patterns, select_names
from stepwatch.utils.messages import some


class ActivationMonitor(ForwardWatcher):
    """Logs the size of modules' outputs, and reports the first one that is not finite.

    It logs `activation_rms/<module>` and `activation_max/<module>`, the largest absolute value,
    over all micro-batches and ranks of a step. For a module that computes attention, it logs the
    largest logit as `attention_logit_max/<module>`.
    """

    needs = ("statistics", "activations")

    every: When = 100
    """The steps to measure: a number of steps, a time string or a schedule. Other steps run without
    forward hooks."""
    target: Patterns = dataclasses.field(default_factory=lambda: [ALL])
    """The modules to measure: one or more regular expressions to search for in their names, or `*`
    for all."""
    invert: bool = False
    """If true, measure the modules that `target` does not match."""

    _pending: tuple[int, Sequence[str], Callable[[], list[float]]] | None = None

    def on_start(self, run: Run) -> None:
        names = _probe(run).module_names()
        self._names = select_names("module", names, self.target, self.invert)
        self._is_attached = False
        self._reported: set[str] = set()
        compiled = _probe(run).compiled_blocks()
        hidden = [b for b in compiled if any(n.startswith(f"{b}.") or not b for n in self._names)]
        if hidden and run.is_training:
            blocks = some(hidden, 8) if all(hidden) else "the whole model"
            run.warn(f"ActivationMonitor cannot see into these compiled blocks: {blocks}")

    def on_stage_start(self, run: Run) -> None:
        if run.stage != "train" and self._is_attached:
            _probe(run).pause(True)
        super().on_stage_start(run)

    def on_step_start(self, run: Run) -> None:
        self._report_pending(run)
        super().on_step_start(run)

    def on_stage_end(self, run: Run) -> None:
        _probe(run).pause(False)

    @read_only
    def on_before_update(self, run: Run) -> None:
        if not self._is_attached:
            return
        self._is_attached = False
        found = _probe(run).take(self)
        if found is None:
            run.warn(
                "ActivationMonitor's forward hooks were not called. It cannot see into "
                "torch.compile, or measure a forward pass that ran before the step began."
            )
            return
        # Scaled so that reduce="norm" gives the RMS over all ranks.
        rms = found.rms._replace(values=found.rms.values / math.sqrt(run.world_size))
        run.log_each("activation_rms", rms, reduce="norm")
        run.log_each("activation_max", found.largest, reduce="max")
        if found.attention:
            run.log_each("attention_logit_max", found.attention, reduce="max")
        arrays = run.host.arrays
        self._pending = run.step, found.calls, arrays.fetch([arrays.hold(found.largest_by_call)])

    def on_close(self, run: Run) -> None:
        self._report_pending(run)

    def _attach_if_due(self, run: Run) -> None:
        if not self._is_attached and run.due_next(self.every):
            self._is_attached = True
            probe = _probe(run)
            if probe.may_recompile() and not probe.compiled_blocks():
                run.warn(
                    "ActivationMonitor leaves out attention logits, because looking for them "
                    "would compile this process's compiled functions again."
                )
            probe.watch(self, self._names)

    def _report_pending(self, run: Run) -> None:
        """Check the previous step's values, which have reached the CPU by now without a sync."""
        pending, self._pending = self._pending, None
        if pending is None:
            return
        step, calls, wait = pending
        sizes = wait()
        index = next((index for index, size in enumerate(sizes) if not math.isfinite(size)), None)
        if index is None or calls[index] in self._reported:
            return
        name = calls[index]
        self._reported.add(name)
        before = f", after {calls[index - 1]} peaked at {sizes[index - 1]:.4g}" if index else ""
        run.report(
            "nonfinite",
            f"The first module whose output was not finite is {name}{before}. "
            "Check that module's input and weights, and whether it overflows in this precision.",
            evidence={
                "module": name,
                "largest": sizes[index],
                "cause": "unknown",
                "suspect_samples": [],
                "suspect_parameters": [],
            },
            step=step,
        )


def _probe(run: Run) -> ActivationProbe:
    assert run.host.activations is not None
    return run.host.activations
