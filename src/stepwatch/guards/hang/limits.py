"""How long each phase of a run may take."""

import time

from stepwatch.api.clock import Phase

_TIMES_THE_LONGEST = 10
_TIMES_THE_FIRST = 2
# torch.compile and DDP do some of their setting up only in the second and third step.
_LEARNING_STEPS = 3


class Limits:
    def __init__(
        self,
        *,
        fixed_s: float | None,
        least_s: float,
        first_step_s: float,
        evaluation_s: float,
        saving_s: float,
    ) -> None:
        self.step_s = least_s if fixed_s is None else fixed_s
        self._learns = fixed_s is None
        self._first_step_s = first_step_s
        self._pauses: dict[Phase, float] = {
            "evaluation": evaluation_s,
            "saving": saving_s,
            "idle": max(evaluation_s, saving_s),
        }
        self._since = time.monotonic()
        self._weight = 0

    def allowance(self, phase: Phase, steps_done: int) -> float | None:
        """What the phase that now begins gets instead of `step_s`. Learns from the one before."""
        is_early = steps_done < (_LEARNING_STEPS if self._learns else 1)
        allowance = self._pauses.get(phase)
        if self._learns:
            now = time.monotonic()
            self.step_s = max(self.step_s, self._weight * (now - self._since))
            self._since = now
            # Compiling again later takes about as long as it did at first.
            self._weight = 0 if allowance else _TIMES_THE_FIRST if is_early else _TIMES_THE_LONGEST
        if is_early:
            allowance = max(allowance or 0.0, self._first_step_s)
        return allowance and max(allowance, self.step_s)
