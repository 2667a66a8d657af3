"""`DisableHalfPrecision`."""

import math
from typing import Any

from stepwatch.api.callback import Callback
from stepwatch.api.run import Run
from stepwatch.compression.quantization.recognition import any_fake_quantizes


class DisableHalfPrecision(Callback):
    """Turns off autocast and the loss scaler for good once any layer uses fake quantization.

    The switch happens between two steps, and is logged as `quant_start_epoch`.
    """

    needs = ("precision", "updates")
    critical = True

    _start_epoch: float | None = None

    @property
    def quant_start_epoch(self) -> float:
        """The epochs completed at the switch, including a fraction. Infinite before the switch."""
        return math.inf if self._start_epoch is None else self._start_epoch

    def on_start(self, run: Run) -> None:
        assert run.host.precision is not None
        self._has_gradients = self._has_checked = False
        if not run.clock.step:
            self._start_epoch = None
        if self._start_epoch is None:
            # The user's own code may prepare the model between our hooks and the forward pass.
            run.host.precision.before_forward(lambda: self._check_once(run))
        else:
            self._switch_off(run)

    def on_stage_start(self, run: Run) -> None:
        self._check(run)

    def on_batch_start(self, run: Run, batch: Any) -> None:
        if run.stage == "train":  # Modifiers start in `on_step_start`, which has now run.
            self._check(run)

    def on_loss(self, run: Run, loss: Any) -> None:
        self._has_gradients = True

    def on_step_end(self, run: Run) -> None:
        self._has_gradients = self._has_checked = False

    def state_dict(self) -> dict[str, Any]:
        return {"quant_start_epoch": self._start_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start_epoch = state["quant_start_epoch"]

    def _check_once(self, run: Run) -> None:
        if not self._has_checked:
            self._check(run)
            self._has_checked = True

    def _check(self, run: Run) -> None:
        """Never switch in the middle of a step, or only some of its gradients would be scaled."""
        self._has_checked = False
        if self._start_epoch is not None or self._has_gradients:
            return
        if any_fake_quantizes(run.model.modules()):
            clock = run.clock
            begun = run.update.micro_batches if run.step > clock.step else 0
            share = (clock.batch_in_epoch - begun) / (clock.batches_per_epoch or math.inf)
            self._start_epoch = clock.epoch + share
            self._switch_off(run)
            run.log({"quant_start_epoch": self._start_epoch}, reduce="none")
            run.warn(f"quantization is on, so half precision is off from step {clock.step + 1}")

    def _switch_off(self, run: Run) -> None:
        assert run.host.precision is not None
        if not run.host.precision.switch_off():
            run.warn(
                "the model still computes in half precision, because of its own dtype or FSDP's "
                "mixed-precision policy. DisableHalfPrecision changes neither."
            )
