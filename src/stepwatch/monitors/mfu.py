"""The two sides of MFU: the FLOPs that a step needs, and those that the devices could do."""

from stepwatch.api.run import Run
from stepwatch.monitors.peak_flops import peak_flops
from stepwatch.utils.errors import describe


class FlopMeter:
    """Takes each figure from the user where given, and finds it out during one step otherwise."""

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
                "speed/mfu is left out: give SpeedMonitor flops_per_token, flops_per_sample "
                "or count_flops=True"
            )

    def start_step(self, run: Run) -> None:
        if self._needs_peak and run.host.device.name and run.host.precision:
            run.host.precision.compute_dtype()
        if self._wants_count:
            self._wants_count = False
            if run.host.flops is None:
                run.warn(f"speed/mfu is left out: {run.host.name} cannot count FLOPs")
            else:
                run.host.flops.record()
                self._is_recording = True

    def step_flops(self, run: Run) -> float | None:
        """What the step just completed needed, over all ranks. Padding needs none."""
        if self._is_recording:
            self._is_recording = False
            self._count(run)
        if self._needs_peak:
            self._needs_peak = False
            self._look_up_peak(run)
        rate, count, unit = self._per_token, run.update.tokens, "tokens"
        if rate is None:
            rate, count, unit = self._per_sample, run.update.samples, "samples"
        if rate is not None and count is None:
            run.warn(f"speed/mfu is left out, since the {unit} in a batch cannot be counted")
        return None if rate is None or count is None else rate * count

    def utilization(self, run: Run, flops_per_s: float) -> float | None:
        if self._peak is None:
            return None
        mfu = flops_per_s / (self._peak * run.world_size)
        if mfu > 1:
            run.warn("speed/mfu is above 1, so the FLOPs or the peak behind it are wrong")
        return mfu

    def _count(self, run: Run) -> None:
        assert run.host.flops is not None
        try:
            flops = run.host.flops.count() * run.ranks.data_parallel_size
        except Exception as error:
            run.warn(
                f"speed/mfu is left out: counting FLOPs failed ({describe(error)}). "
                "Give SpeedMonitor flops_per_token or flops_per_sample."
            )
            return
        if flops and run.update.padded_tokens:
            self._per_token = flops / run.update.padded_tokens
        elif flops and run.update.samples:
            self._per_sample = flops / run.update.samples
        else:
            run.warn("speed/mfu is left out: the first step had no FLOPs or no batch to count")

    def _look_up_peak(self, run: Run) -> None:
        device, precision = run.host.device.name, run.host.precision
        dtype = precision.compute_dtype() if device and precision else None
        self._peak = peak_flops(device, dtype) if device and dtype else None
        if self._peak is None:
            where = f"{device} in {dtype or 'an unknown dtype'}" if device else "a CPU"
            run.warn(f"speed/mfu is left out: no peak is known for {where}. Give peak_flops.")
