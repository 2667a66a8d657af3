"""The two inputs of MFU: the devices' peak FLOP/s, and the FLOPs of a step."""

import re
from typing import NamedTuple

from stepwatch.api.run import Run
from stepwatch.utils.errors import describe

_TITAN = "pytorch/torchtitan, tools/utils.py"
_ML_ENGINEERING = "stas00/ml-engineering, compute/accelerator"
_LIGHTNING = "Lightning's throughput table"
_COMPOSER = "Composer's speed monitor"
_SECOND_HAND = "public MFU tables (second hand)"

_HALF = ("bfloat16", "float16")


class Peak(NamedTuple):
    words: str
    """Each must be a whole word in the device's name, so that `L4` does not match an L40."""
    tflops: float
    source: str
    dtypes: tuple[str, ...] = _HALF


# Dense peaks: vendors mostly advertise the sparse figure, which is twice as high.
# The first match wins, so a variant must come before its family.
PEAKS = (
    Peak("GB300", 2500, _TITAN),
    Peak("GB200", 2500, _TITAN),
    Peak("B300", 2250, _TITAN),
    Peak("B200", 2250, _TITAN),
    Peak("GH200", 989, _ML_ENGINEERING),
    Peak("H200 NVL", 835, f"half the sparse figure in {_LIGHTNING}"),
    Peak("H200", 989, _TITAN),
    Peak("H100 NVL", 835, _TITAN),
    Peak("H100 PCIE", 756, _TITAN),
    Peak("H100", 989, _TITAN),
    Peak("H20", 148, f"{_TITAN}, from a press report"),
    Peak("A100", 312, _TITAN),
    Peak("L40S", 362, _TITAN),
    Peak("L40", 181, _LIGHTNING),
    Peak("L4", 121, _LIGHTNING),
    Peak("RTX A6000", 154.85, _TITAN),
    Peak("A10", 125, _COMPOSER),
    Peak("A40", 149.7, _SECOND_HAND),
    Peak("A30", 165, _SECOND_HAND),
    Peak("RTX 5090", 209.5, _SECOND_HAND),
    Peak("RTX 4090", 165.2, _SECOND_HAND),
    Peak("RTX 3090", 71, _SECOND_HAND),
    Peak("MI355X", 2500, _TITAN),
    Peak("MI325X", 1300, _TITAN),
    Peak("MI300X", 1300, _TITAN),
    Peak("MI250X", 191.5, f"{_TITAN}; a card shows as two devices"),
    Peak("V100 SXM2", 125, _COMPOSER, ("float16",)),
    Peak("T4", 65, _COMPOSER, ("float16",)),
)

# These words mark MIG slices and variants that share a listed device's name, but not its peak.
_OTHER_DEVICE = {"MIG", "LAPTOP", "TI", "D"}


def peak_flops(device_name: str, dtype: str) -> float | None:
    """Return the peak FLOP/s of one device in `dtype`, or `None` if the table has no entry."""
    words = set(re.split(r"[^A-Z0-9]+", device_name.upper()))
    peak = next((peak for peak in PEAKS if words.issuperset(peak.words.split())), None)
    if peak is None or dtype not in peak.dtypes or words & _OTHER_DEVICE:
        return None
    return peak.tflops * 1e12


class FlopMeter:
    """Computes FLOPs and MFU. What the user did not give is determined in the first step."""

    def __init__(
        self,
        run: Run,
        *,
        per_token: float | None,
        per_sample: float | None,
        counts: bool,
        peak: float | None,
    ) -> None:
        self._per_token = per_token
        self._per_sample = per_sample
        self._peak = peak
        is_given = per_token is not None or per_sample is not None
        self._wants_count = not is_given and (counts or peak is not None)
        self._is_recording = False
        self._needs_peak = peak is None and (is_given or counts)
        if not (is_given or self._wants_count) and run.host.device.name:
            run.warn(
                "speed/mfu is not logged: give SpeedMonitor flops_per_token, flops_per_sample "
                "or count_flops=True"
            )

    def start_step(self, run: Run) -> None:
        if self._needs_peak and run.host.device.name and run.host.precision:
            run.host.precision.compute_dtype()
        if self._wants_count and not run.step_starts_after_forward:
            self._record(run)

    def step_flops(self, run: Run) -> float | None:
        """Return the FLOPs of the step that just ended, over all ranks and without padding."""
        if self._is_recording:
            self._is_recording = False
            self._count(run)
        elif self._wants_count:  # The first forward pass came before its step began.
            self._record(run)
        if self._needs_peak:
            self._needs_peak = False
            self._look_up_peak(run)
        flops_each, count, unit = self._per_token, run.update.tokens, "tokens"
        if flops_each is None:
            flops_each, count, unit = self._per_sample, run.update.samples, "samples"
        if flops_each is not None and count is None:
            run.warn(f"speed/mfu is not logged: the {unit} in a batch cannot be counted")
        return None if flops_each is None or count is None else flops_each * count

    def utilization(self, run: Run, flops_per_s: float) -> float | None:
        if self._peak is None:
            return None
        mfu = flops_per_s / (self._peak * run.world_size * run.host.device.count)
        if mfu > 1:
            run.warn("speed/mfu is above 1, so the FLOP count or the peak FLOP/s is wrong")
        return mfu

    def _record(self, run: Run) -> None:
        self._wants_count = False
        if run.host.flops is None:
            run.warn(f"speed/mfu is not logged: {run.host.name} cannot count FLOPs")
        else:
            run.host.flops.record()
            self._is_recording = True

    def _count(self, run: Run) -> None:
        assert run.host.flops is not None
        try:
            flops = run.host.flops.count() * run.ranks.data_parallel_size
        except Exception as error:
            run.warn(
                f"speed/mfu is not logged: counting FLOPs failed ({describe(error)}). "
                "Give SpeedMonitor flops_per_token or flops_per_sample."
            )
            return
        if flops and run.update.padded_tokens:
            self._per_token = flops / run.update.padded_tokens
        elif flops and run.update.samples:
            self._per_sample = flops / run.update.samples
        else:
            run.warn("speed/mfu is not logged: the first step had no FLOPs or no batch to count")

    def _look_up_peak(self, run: Run) -> None:
        device, precision = run.host.device.name, run.host.precision
        dtype = precision.compute_dtype() if device and precision else None
        self._peak = peak_flops(device, dtype) if device and dtype else None
        if self._peak is None:
            where = f"{device} in {dtype or 'an unknown dtype'}" if device else "a CPU"
            run.warn(f"speed/mfu is not logged: no peak is known for {where}. Set peak_flops.")
