"""Ends a run. Every part is closed, even if closing an earlier one fails."""

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from stepwatch.api.run import Request, Run
from stepwatch.engine.outputs import Outputs
from stepwatch.engine.run import EngineRun
from stepwatch.utils.errors import GuardError, OtherRunError, describe
from stepwatch.utils.messages import warn
from stepwatch.utils.tracebacks import origin_of


def close_run(
    run: EngineRun,
    *,
    end_stages: Callable[[], None],
    flush_unreduced: Callable[[bool], None],
    outputs: Outputs,
    agreed: Mapping[Request, str],
) -> None:
    """Close the run. If `run.error` is set, this uses no collective and raises nothing.

    `flush_unreduced` writes the remaining rows without a collective. Its argument says whether to
    call `on_metrics` for them.
    """
    host, hooks, first_error = run.host, run.hooks, run.error
    parts: list[Callable[[], object]] = [
        *([end_stages] if first_error is None else []),
        # With several ranks these rows are not reduced, so callbacks must not act on them.
        lambda: flush_unreduced(run.world_size == 1),
        lambda: host.checkpoints.close(run.error) if host.checkpoints else None,
        lambda: hooks.call("on_finish") if _is_finished(run, agreed) else None,
        hooks.close,
        lambda: flush_unreduced(False),
        lambda: report_if_deleted(run, outputs, looks=True),
        lambda: report_crash(run),
        lambda: outputs.withdraw_launch() if isinstance(run.error, OtherRunError) else None,
        host.release,
        lambda: outputs.close({**_ending(run, agreed), "callbacks": hooks.costs()}),
    ]
    for part in parts:
        try:
            part()
        except BaseException as failure:
            if run.error is None:
                run.error = failure
            else:
                warn(f"closing the run raised a second error ({describe(failure)})", failure)
    if run.error is not None and first_error is None:
        raise run.error


def report_if_deleted(run: Run, outputs: Outputs, *, looks: bool = False) -> None:
    if not outputs.recover_if_deleted(looks=looks):
        return
    checkpoints = run.host.checkpoints
    if checkpoints and checkpoints.saves_regularly:
        run.request_save("the run folder was deleted")
    run.report(
        "folder",
        f"The run folder {run.folder} was deleted or moved while the run was using it. It has been "
        "made again, but lacks the earlier metrics, incidents and checkpoints that were in it. "
        "If it was moved, look for those in the moved folder.",
        action="warn",
    )


def uncaught_exception() -> BaseException | None:
    """For use at exit. In a REPL, `sys.last_value` is from an earlier command."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _is_finished(run: Run, agreed: Mapping[Request, str]) -> bool:
    return run.error is None and "preemption" not in agreed and run.ranks.is_connected


def _ending(run: Run, agreed: Mapping[Request, str]) -> dict[str, Any]:
    if run.error is not None:
        status, reason = "crashed" if is_crash(run.error) else "interrupted", describe(run.error)
    elif "preemption" in agreed:
        status, reason = "preempted", agreed["preemption"]
    elif "stop" in agreed:
        status, reason = "stopped", agreed["stop"]
    else:
        status, reason = "finished", None
    paused = {f"{kind}_s": run.paused_s[kind] for kind in ("evaluation", "saving")}
    return {"status": status, "reason": reason, "end_step": run.clock.step, **paused}


_MAX_SUMMARY = 500


def is_crash(error: BaseException | None) -> bool:
    """Ctrl-C and `sys.exit` end a run on purpose, so they are not crashes."""
    return error is not None and not isinstance(
        error, KeyboardInterrupt | SystemExit | GeneratorExit | OtherRunError
    )


def report_crash(run: Run) -> None:
    error = run.error
    if error is None or not is_crash(error) or isinstance(error, GuardError):
        return
    origin = origin_of(error)
    line = origin.users_line or origin.raised_at
    where = f" at {line}" * bool(line) + f", in {origin.worker}" * bool(origin.worker)
    run.report(
        "crash",
        f"The run crashed in step {run.step} with {origin.error[:_MAX_SUMMARY]}{where}. "
        "The metrics so far are saved; the full traceback is in this incident's evidence.",
        action="raise",
        evidence={
            "exception": type(error).__name__,
            "error": origin.error[:_MAX_SUMMARY],
            "line": line and str(line),
            "code": line and line.code,
            "raised_at": origin.raised_at and str(origin.raised_at),
            "worker": origin.worker,
            "traceback": "".join(traceback.format_exception(error)),
        },
    )
