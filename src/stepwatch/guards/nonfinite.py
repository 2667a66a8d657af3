"""`NonFiniteGuard`: keeps NaN and Inf out of the weights."""

import math
from typing import Any, Literal

from stepwatch.api.callback import ResultsNeeded, read_only
from stepwatch.api.health import Outcome
from stepwatch.api.host import Capability
from stepwatch.api.run import Run
from stepwatch.api.update import Vitals, is_nonfinite
from stepwatch.diagnosis.recorder import Recorder
from stepwatch.guards.diagnosing import DiagnosingGuard
from stepwatch.guards.episodes import Episodes, Finding, marked_suspect, on_ranks
from stepwatch.utils.configurable import Count
from stepwatch.utils.errors import GuardError
from stepwatch.utils.messages import some

_MAX_PARAMETERS_LISTED = 100
_MAX_SUSPECTS = 10
"""The last ones, since a NaN spreads backwards from where it arose."""


class NonFiniteGuard(DiagnosingGuard):
    """Skips an update whose loss or gradients are NaN or Inf on any rank.

    An ordinary fp16 overflow is left to the `GradScaler`, and counted in `guard/overflows`.
    """

    needs = ("statistics", "updates")
    critical = True

    action: Literal["skip", "warn", "stop"] = "skip"
    """What to do with a non-finite step. `skip` drops the update, `warn` reports the step but
    applies the update, and `stop` drops the update and raises `GuardError`."""
    max_consecutive: Count = 10
    """After this many non-finite steps in a row, the run rolls back if it has a `Rollback`.
    Otherwise the guard raises `GuardError` without saving, unless `action` is `warn`."""
    keep_batch: bool = False
    """If true, save the batch that starts each of the first ten streaks of non-finite steps to
    `artifacts/nonfinite/`. `torch.load` returns a list of the step's micro-batches."""
    show_text: bool = True
    """If true, and if the trainer has a tokenizer, an incident in the run folder quotes the start
    of its three most suspect samples. Sinks never get that text."""

    _overflows: int = 0

    def __post_init__(self) -> None:
        self._streaks: dict[int, list[int]] = {}
        """For each optimizer whose latest updates were bad, their number and the first's step."""

    def on_start(self, run: Run) -> None:
        if not run.clock.step:
            self._streaks, self._overflows = {}, 0
        for streak in self._streaks.values():
            streak[1] = streak[1] or run.clock.step + 1 - streak[0]
        action = "warn" if self.action == "warn" else "skip"
        self._begin(
            run, "nonfinite", action, keeps_batch=self.keep_batch, shows_text=self.show_text
        )
        if run.is_training:
            run.record_check("nonfinite", Outcome("passed"))
        self._update_health(run)

    @read_only
    def on_before_update(self, run: Run) -> None:
        vitals = run.update.vitals
        assert vitals is not None
        optimizer, recorder = run.update.optimizer or 0, Recorder.of(run)
        recorder.step_is_measured(run)
        if self._is_bad(run, vitals):
            self._streaks.setdefault(optimizer, [0, run.step])[0] += 1
            recorder.doubt(run, run.step)
            self._episodes_of(run).add(run, lambda: self._examine(run, vitals))
            if self.action != "warn":
                run.request_skip("the step is not finite", unanimous=True)
        else:
            self._streaks.pop(optimizer, None)
            self._episodes_of(run).end(run)
        self._update_health(run)

    def on_step_end(self, run: Run) -> None:
        self._recorder.step_ends(run)
        if run.host.precision and run.host.precision.scales_loss:
            run.log({"guard/overflows": self._overflows}, reduce="none")
        self._batches.clear()
        if not self._streaks:
            return
        optimizer, (count, since) = max(self._streaks.items(), key=lambda each: each[1][0])
        episodes = self._all_episodes.get(optimizer)  # After a resume, its turn may not have come.
        if episodes is None or count < (1 if self.action == "stop" else self.max_consecutive):
            return
        reason = (
            "a step was not finite" if count == 1 else f"{count} steps in a row were not finite"
        )
        if run.health.can_roll_back and self.action != "stop":
            episodes.escalate(run, "rollback", f"The run rolls back, because {reason}.")
            run.request_rollback(reason, unanimous=True)
        elif self.action != "warn":
            self._stop(run, episodes, since, reason)

    def on_close(self, run: Run) -> None:
        self._end(run)

    def state_dict(self) -> dict[str, Any]:
        streaks = [[optimizer, *streak] for optimizer, streak in self._streaks.items()]
        return {"streaks": streaks, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # An earlier release saved only a count. `on_start` works out the step.
        older = [[0, state["in_a_row"], 0]] if state.get("in_a_row") else []
        self._streaks = {optimizer: streak for optimizer, *streak in state.get("streaks", older)}
        self._overflows = state["overflows"]

    def get_needs(self) -> tuple[Capability, ...]:
        return (*(("statistics",) if self.action == "warn" else self.needs), "vitals")

    def results_needed(self, run: Run) -> ResultsNeeded:
        ends_at_once = self.action == "stop" or self.max_consecutive == 1
        if ends_at_once or self._streaks or self._must_see_step(run):
            return "now"
        return "later" if self.action == "warn" else "later, with nonfinite skipped"

    def on_after_rollback(self, run: Run) -> None:
        self._recorder.rolled_back(run)
        self._streaks = {}

    def _update_health(self, run: Run) -> None:
        streaks = self._streaks.values()
        run.health.doubt(self, min(since for _, since in streaks) if streaks else None)

    def _is_bad(self, run: Run, vitals: Vitals) -> bool:
        if is_nonfinite(vitals.loss):
            return True
        if not is_nonfinite(vitals.grad_norm):
            return False
        precision, statistics = run.host.precision, run.host.statistics
        # Once the loss scale has dropped to 1, scaling cannot be the cause.
        if not (precision and statistics and any(vitals.held_back)) or precision.loss_scale() <= 1:
            return True
        self._overflows += 1
        # The scaler skips only the ranks and optimizers in which it saw the overflow. Clipping by
        # a NaN norm would spread the NaN to the others.
        spreads = statistics.clip_norm != math.inf and vitals.grad_norm != math.inf
        skips_all = vitals.held_back[0] == (1 if run.update.groups else len(run.optimizers))
        is_shared = len(set(vitals.held_back)) == 1 and all(map(is_nonfinite, vitals.grad_norms))
        if not is_shared or (spreads and not skips_all):
            run.request_skip("the scaled gradients overflowed", unanimous=True)
        return False

    def _examine(self, run: Run, vitals: Vitals) -> Finding:
        bad_losses = [rank for rank, each in enumerate(vitals.losses) if is_nonfinite(each)]
        bad_norms = [rank for rank, each in enumerate(vitals.grad_norms) if is_nonfinite(each)]
        ranks = bad_losses or bad_norms or list(range(run.world_size))
        parameters = _nonfinite_parameters(run, bad_norms)
        if is_nonfinite(vitals.loss):
            problem = f"the loss was {vitals.loss}{on_ranks(ranks, run.world_size)}"
        else:
            problem = "the loss was finite"
        if parameters:
            where = on_ranks(bad_norms, run.world_size) * (len(bad_norms) < run.world_size)
            problem += f", and the gradients of {some(parameters)} had no finite norm{where}"
        evidence: dict[str, Any] = {
            "loss": vitals.loss,
            "grad_norm": vitals.grad_norm,
            "ranks": ranks,
            "parameters": parameters[:_MAX_PARAMETERS_LISTED],
        }
        if parameters:
            evidence["suspect_parameters"] = parameters[::-1][:_MAX_SUSPECTS]
        diagnose = Recorder.of(run).examine(run)
        note = "" if self.keep_batch else "NonFiniteGuard(keep_batch=True) would save the batch."
        if files := self._keep_batches(run, "nonfinite", ranks):
            note, evidence["batches"] = f"The batch is in {some(files)}.", files
        return Finding(problem, diagnose, evidence, ranks[0], note)

    def _stop(self, run: Run, episodes: Episodes, since: int, reason: str) -> None:
        checkpoints = run.host.checkpoints
        marked = checkpoints.distrust(since, reason) if checkpoints else []
        message = episodes.escalate(
            run,
            "stop",
            f"The run stops, because {reason}.{marked_suspect(marked)} With Rollback(), it would "
            "have gone back to sound weights.",
        )
        run.ranks.barrier()  # Or the launcher may kill rank 0 before it writes the incident.
        raise GuardError(message)


def _nonfinite_parameters(run: Run, bad_ranks: list[int]) -> list[str]:
    norm = run.statistic("grad_norm")
    names = []
    if norm is not None and run.rank in bad_ranks[:1]:
        values = run.host.arrays.fetch([run.host.arrays.hold(norm.values)])()
        names = [name for name, x in zip(norm.names, values, strict=True) if not math.isfinite(x)]
    if bad_ranks and bad_ranks[0]:
        names = run.ranks.gather(names).get(bad_ranks[0], [])
    return names
