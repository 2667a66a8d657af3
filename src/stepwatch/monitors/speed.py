"""Step time, throughput, MFU and ETA."""

from collections import deque
from typing import Any, NamedTuple

from stepwatch.api import advice
from stepwatch.api.callback import Callback, ResultsNeeded
from stepwatch.api.run import Run
from stepwatch.monitors.mfu import FlopMeter
from stepwatch.utils.configurable import Count, Function, Positive
from stepwatch.utils.errors import ConfigError


class _Totals(NamedTuple):
    """Running sums over this launch. A window is the difference between two of them."""

    seconds: float = 0.0
    samples: float = 0
    tokens: float = 0
    padded_tokens: float = 0
    flops: float = 0.0


class SpeedMonitor(Callback):
    """Logs step time, data wait, throughput, MFU and ETA.

    The keys start with `speed/` and `time/`. It also logs the totals `train/samples` and
    `train/tokens`. Evaluation and saving do not count as step time.
    """

    window_size: Count = 100
    """The number of recent steps that throughput, MFU and the ETA are averaged over."""

    flops_per_token: Positive | None = None
    """The forward and backward FLOPs for one token, for MFU. For a transformer, this is about 6
    times the number of parameters."""

    flops_per_sample: Positive | None = None
    """The forward and backward FLOPs for one sample. Give this or `flops_per_token`, not both."""

    count_flops: bool = False
    """If true, and neither of the two FLOP figures is given, count the first step's FLOPs with
    torch's flop counter. Setting `peak_flops` implies this."""

    peak_flops: Positive | None = None
    """The peak FLOP/s of one device. By default, the dense peak for the device and dtype is looked
    up in a built-in table."""

    count_samples: Function | None = None
    """A function, or `module:function`, that takes a micro-batch and returns its number of samples.
    By default they are counted from the batch's shapes."""

    count_tokens: Function | None = None
    """A function, or `module:function`, that takes a micro-batch and returns its number of tokens.
    By default they are counted from the batch's shapes and attention mask."""

    def __post_init__(self) -> None:
        if self.flops_per_token is not None and self.flops_per_sample is not None:
            raise ConfigError("give flops_per_token or flops_per_sample, not both")
        self._train_s = 0.0

    def on_start(self, run: Run) -> None:
        run.count_with(samples=self.count_samples, tokens=self.count_tokens)
        if not run.clock.step:
            self._train_s = 0.0
        self._window = deque([_Totals()], maxlen=self.window_size + 1)
        self._first_step = run.clock.step + 1
        self._paused_s = dict(run.paused_s)
        self._flops = FlopMeter(
            run,
            per_token=self.flops_per_token,
            per_sample=self.flops_per_sample,
            counts=self.count_flops,
            peak=self.peak_flops,
        )

    def on_step_start(self, run: Run) -> None:
        self._flops.start_step(run)

    def on_step_end(self, run: Run) -> None:
        update, clock = run.update, run.clock
        flops = self._flops.step_flops(run)
        self._train_s += update.duration_s
        if run.step == self._first_step + 1 and self.window_size > 1:
            self._window.popleft()  # The first step pays for compilation and warm-up.
        last = self._window[-1]
        self._window.append(
            _Totals(
                last.seconds + update.duration_s,
                last.samples + (update.samples or 0),
                last.tokens + (update.tokens or 0),
                last.padded_tokens + (update.padded_tokens or 0),
                last.flops + (flops or 0.0),
            )
        )
        timings = {"speed/step_s": update.duration_s, "time/train_s": self._train_s}
        run.log(timings | self._rates(run, has_flops=flops is not None))
        if update.data_wait_s is not None:
            run.log({"speed/data_wait_s": update.data_wait_s}, reduce="max")
        if (paused_s := run.paused_s) != self._paused_s:
            for kind in ("evaluation", "saving"):
                if seconds := paused_s[kind] - self._paused_s[kind]:
                    run.log({f"time/{kind}_s": seconds})
            self._paused_s = dict(paused_s)
        totals = {
            "time/elapsed_s": clock.elapsed_s,
            "train/samples": None if update.samples is None else clock.samples,
            "train/tokens": None if update.tokens is None else clock.tokens,
        }
        run.log({key: value for key, value in totals.items() if value is not None}, reduce="none")

    def results_needed(self, run: Run) -> ResultsNeeded:
        return "later"

    def state_dict(self) -> dict[str, Any]:
        return {"train_s": self._train_s}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._train_s = state["train_s"]

    def _rates(self, run: Run, has_flops: bool) -> dict[str, float]:
        first, last = self._window[0], self._window[-1]
        seconds = last.seconds - first.seconds
        if seconds <= 0:
            return {}
        rates = {}
        if run.update.samples is None:
            run.warn(
                "speed/samples_per_s is not logged: stepwatch did not see the batch or cannot "
                f"count it. {advice.COUNT_SAMPLES}."
            )
        else:
            rates["speed/samples_per_s"] = (last.samples - first.samples) / seconds
        if run.update.tokens is not None:
            rates["speed/tokens_per_s"] = (last.tokens - first.tokens) / seconds
            if run.update.padded_tokens is not None:
                padded = last.padded_tokens - first.padded_tokens
                rates["speed/padded_tokens_per_s"] = padded / seconds
        if has_flops:
            flops_per_s = rates["speed/flops_per_s"] = (last.flops - first.flops) / seconds
            if (mfu := self._flops.utilization(run, flops_per_s)) is not None:
                rates["speed/mfu"] = mfu
        if (steps_left := run.clock.steps_left) is not None:
            rates["time/eta_s"] = steps_left * seconds / (len(self._window) - 1)
        return rates
