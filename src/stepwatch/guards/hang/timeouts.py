"""How long each phase of a run may take."""

import functools
import time
from collections.abc import Callable, Mapping

from stepwatch.api.clock import Phase

_STEP_FACTOR = 10
_EARLY_FACTOR = 2
# torch.compile and DDP finish setting up only in the second and third step.
_LEARNING_STEPS = 3


class Timeouts:
    """Without `fixed_s`, it learns the timeout for the phases of a step.

    Attributes:
        longest_stall: Returns the most that the last phase took while the process was running.
    """

    def __init__(
        self,
        *,
        fixed_s: float | None,
        least_s: float,
        first_step_s: float,
        evaluation_s: float,
        saving_s: float,
        killed: Mapping[int, float],
    ) -> None:
        """`killed` has the steps in which earlier launches were killed, and their timeouts."""
        self.step_s = least_s if fixed_s is None else fixed_s
        self.longest_stall: Callable[[], float] = functools.partial(float, "inf")
        self._learns = fixed_s is None
        self._first_step_s = first_step_s
        self._killed = killed if self._learns else {}
        self._pauses: dict[Phase, float] = {
            "evaluation": evaluation_s,
            "saving": saving_s,
            "idle": max(evaluation_s, saving_s),
        }
        self._since = time.monotonic()
        self._factor = 0

    def allowance(self, phase: Phase, step: int, steps_done: int) -> float | None:
        """Learn from the last phase. Return the new phase's timeout, or `None` to use `step_s`."""
        is_early = steps_done < (_LEARNING_STEPS if self._learns else 1)
        allowance = self._pauses.get(phase)
        if self._learns:
            now = time.monotonic()
            if self._factor * (took_s := now - self._since) > self.step_s:
                self.step_s = max(self.step_s, self._factor * min(took_s, self.longest_stall()))
            self._since = now
            # Early steps count too: a later recompilation takes about as long as the first one.
            self._factor = 0 if allowance else _EARLY_FACTOR if is_early else _STEP_FACTOR
        if is_early:
            allowance = max(allowance or 0.0, self._first_step_s)
        if step in self._killed:  # It may only be slow, and would then be killed in every launch.
            allowance = max(allowance or 0.0, self._first_step_s, 2 * self._killed[step])
        return allowance and max(allowance, self.step_s)
