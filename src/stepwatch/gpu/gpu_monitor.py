"""`GpuMonitor`: NVML's readings for each rank's device."""

import threading
import time
from typing import Any

from stepwatch.api.interval import Seconds, as_seconds
from stepwatch.api.metrics import Reduce
from stepwatch.api.run import Run
from stepwatch.api.schedules import When
from stepwatch.gpu import driver
from stepwatch.gpu.tool import Periodic, Turns, warn_idle

_CLOSE_WAIT_S = 2.0
_STALE_AFTER_S = 10.0
_MEANS = ("utilization", "power_w", "sm_clock_mhz")


class _Sampler:
    """Polls NVML on a background thread, because the driver can take seconds to answer."""

    def __init__(self, nvml: driver.Nvml, uuid: str, interval_s: float) -> None:
        self.error: str | None = None
        self.energy_j: float | None = None
        """The energy used since the first sample."""
        self._nvml, self._uuid, self._interval_s = nvml, uuid, interval_s
        self._latest: dict[str, float] = {}
        self._latest_at = 0.0
        self._throttled: set[str] = set()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._poll, name="stepwatch-nvml", daemon=True)
        self._thread.start()

    def take(self) -> dict[str, float]:
        """Return the latest sample, with every throttle reason seen since the last call."""
        with self._lock:
            throttled, self._throttled = self._throttled, set()
            is_stale = time.monotonic() - self._latest_at > _STALE_AFTER_S + self._interval_s
            return {} if is_stale else self._latest | dict.fromkeys(throttled, 1.0)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_WAIT_S)

    def _poll(self) -> None:
        first_j = None
        while not self._closing.is_set():
            try:
                sample = self._nvml.sample(self._uuid)
            except driver.UnavailableError as error:
                self.error = str(error)
            else:
                if (total_j := sample.pop("energy_j", None)) is not None:
                    first_j = total_j if first_j is None else first_j
                    self.energy_j = total_j - first_j
                with self._lock:
                    self._latest, self._latest_at = sample, time.monotonic()
                    self._throttled |= {k for k, on in sample.items() if "throttle/" in k and on}
            self._closing.wait(self._interval_s)
        self._nvml.close()


class GpuMonitor(Periodic):
    """Logs GPU utilisation, power, energy, clock speed, temperature and throttling.

    The keys start with `gpu/`. A background thread on each rank samples NVML, so training never
    waits for the driver.
    """

    needs = ("torch",)

    schedule: When = 1
    """The steps at which to log the latest sample: a number of steps, a time string or a
    schedule."""
    interval: Seconds = 1
    """The time between samples, in seconds or as a time string."""

    _sampler: _Sampler | None = None
    _energy_j: float = 0.0
    """The energy that this rank's GPU used in earlier launches."""

    def on_start(self, run: Run) -> None:
        self._turns = None
        if not run.clock.step:
            self._energy_j = 0.0
        if reason := driver.why_no_cuda():
            warn_idle(self, run, reason)
            return
        uuid = driver.device_uuid(run.host.device.cuda_index)
        try:
            self._sampler = _Sampler(driver.Nvml(), uuid, as_seconds(self.interval))
        except driver.UnavailableError as error:
            warn_idle(self, run, str(error))
        else:
            self._turns = Turns(self.schedule)

    def on_close(self, run: Run) -> None:
        if self._sampler:
            self._sampler.close()
            self._energy_j, self._sampler = self._total_j(), None

    def state_dict(self) -> dict[str, Any]:
        return {"energy_j": self._total_j()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._energy_j = state["energy_j"]

    def _total_j(self) -> float:
        return self._energy_j + ((self._sampler and self._sampler.energy_j) or 0.0)

    def _act(self, run: Run, turn: str) -> None:
        assert self._sampler is not None
        if self._sampler.error:
            run.warn_here(
                f"gpu/* is not logged while the GPU cannot be read ({self._sampler.error})"
            )
        for name, value in self._sampler.take().items():
            reduce: Reduce = "mean" if name in _MEANS else "max"
            run.log({f"gpu/{name}": value}, reduce=reduce)
        if self._sampler.energy_j is not None:
            run.log({"gpu/energy_j": self._total_j()}, reduce="sum")
