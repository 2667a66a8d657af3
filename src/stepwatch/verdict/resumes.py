"""What the verdict says on how to resume a run, and on its resumes so far."""

from typing import Any

from stepwatch.utils.messages import counted
from stepwatch.verdict.glance import Glance


def how_to_resume(run: Glance) -> str:
    if run.incidents.ending and run.incidents.ending.action == "requeue":
        return "Check that the job is in Slurm's queue. It will resume automatically."
    if (step := run.checkpoint_step()) is not None:
        return f"Run the same command again. It resumes from the checkpoint of step {step:,}."
    savers = run.callback_arguments("checkpoint_saver")
    folders = (each.get("save_folder") for each in savers if not each.get("weights_only"))
    if places := " and ".join(map(str, filter(None, folders))):
        return f"Run the same command again. It looks for a checkpoint in {places}."
    if savers:
        return "There is no checkpoint to resume from, so the same command starts from scratch."
    return "stepwatch has no checkpoint of this run. Add CheckpointSaver() to allow a resume."


def how_verified(checks: list[dict[str, Any]]) -> str | None:
    """Say what the resumes were verified on. A difference has an incident of its own."""
    if any(each.get("differs") or each.get("state") == "differs" for each in checks):
        return None
    counts = [n for each in checks if type(n := each.get("verified_steps")) is int and n]
    loaded = sum(each.get("state") == "verified" for each in checks)

    def which(count: int) -> str:
        if count < len(checks):
            return f"{count} of {len(checks)} resumes"
        return {1: "the resume", 2: "both resumes"}.get(count, f"all {count} resumes")

    state = f"Verified the loaded state of {which(loaded)}"
    if not counts:
        no_step = "No step has been compared with an earlier launch's."
        return f"{state if loaded else 'Could not verify the loaded state'}. {no_step}"
    steps = f"on {counted(sum(counts), 'step')} that had been done before"
    if loaded > len(counts):
        return f"{state}, and {len(counts)} of them {steps}."
    return f"Verified {which(len(counts))} {steps}."
