"""What is recorded when an exception ends a run."""

import traceback

from stepwatch.core.errors import GuardError, describe
from stepwatch.core.run import Run

_MAX_SUMMARY = 500


def is_crash(error: BaseException | None) -> bool:
    """Ctrl-C and `sys.exit` end a run on purpose."""
    return error is not None and not isinstance(
        error, KeyboardInterrupt | SystemExit | GeneratorExit
    )


def report_crash(run: Run) -> None:
    error = run.error
    if error is None or not is_crash(error) or isinstance(error, GuardError):
        return
    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    summary = describe(error)[:_MAX_SUMMARY]
    run.report(
        "crash",
        f"The run crashed in step {run.step} with {summary}{where}. "
        "The metrics so far are saved; the full traceback is in this incident's evidence.",
        action="raise",
        evidence={
            "exception": type(error).__name__,
            "traceback": "".join(traceback.format_exception(error)),
        },
    )
