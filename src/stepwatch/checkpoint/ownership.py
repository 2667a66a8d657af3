"""Decides whether the run in a folder is the one that the script asks for, or another one."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from stepwatch.api.ranks import Ranks
from stepwatch.checkpoint import settings
from stepwatch.checkpoint.directory import CheckpointDirectory, directories_for
from stepwatch.checkpoint.manifest import Ending, Manifest
from stepwatch.checkpoint.resume import newest_first
from stepwatch.checkpoint.saver import CheckpointSaver
from stepwatch.checkpoint.settings import Changes, Settings
from stepwatch.engine.plan import Plan
from stepwatch.run_folder import layout
from stepwatch.utils.changes import listed_changes
from stepwatch.utils.errors import OtherRunError
from stepwatch.utils.messages import warn


class _MadeHere(NamedTuple):
    step: int
    weights_mark: object
    has_ended: bool


_made_here: dict[tuple[int, str], _MadeHere] = {}
"""By process and run ID. A forked child is another process."""


def note_launch(run_id: str, step: int, weights_mark: object, *, has_ended: bool) -> None:
    """Remember that this process has trained a run, and the weights that it left the model with."""
    _made_here[os.getpid(), run_id] = _MadeHere(step, weights_mark, has_ended)


_owners: dict[tuple[int, str], list[object]] = {}
"""By process and run ID: the weights of the model that a run belongs to, before and after it."""


def note_owner(run_id: str, *weights_marks: object) -> None:
    _owners.setdefault((os.getpid(), run_id), []).extend(weights_marks)


class SavedRun(NamedTuple):
    """A run, as its newest full checkpoint describes it."""

    location: str
    manifest: Manifest
    ending: Ending | None

    @property
    def made_here(self) -> _MadeHere | None:
        """`None` also if another process has continued the run since."""
        made = _made_here.get((os.getpid(), self.manifest.run_id))
        return made if made and self.manifest.step <= made.step else None

    def differences(self, asked: Settings, *, with_hints: bool) -> Changes:
        """Return the settings that make `asked` another experiment. Its length does not."""
        ignored = (*settings.TOTALS, "world_size", *(() if with_hints else settings.HINTS))
        return settings.without(settings.changes(self.manifest.settings, asked), ignored)

    def is_of_another_model(self, asked: Settings, weights_mark: object) -> bool:
        """Whether the run is over, and this process has given it to a model with other weights."""
        marks = _owners.get((os.getpid(), self.manifest.run_id), [None])
        is_other = None not in (weights_mark, *marks) and weights_mark not in marks
        return is_other and self.has_no_steps_left(asked) is not False

    def has_no_steps_left(self, asked: Settings) -> bool | None:
        """`None` if the run has ended, but the length that the script asks for is unknown."""
        if self.ending is None or self.ending.has_reached_goal:
            return self.ending is not None
        steps, epochs = (asked.get(name) for name in settings.TOTALS)
        if steps is None and epochs is None:
            return None
        return (steps is not None and self.ending.step >= steps) or (
            epochs is not None and self.ending.epochs >= epochs
        )


def choose_folder(
    plan: Plan,
    ranks: Ranks,
    weights_mark: object,
    *,
    look_ahead: Callable[[], Settings] | None = None,
    trains_again: bool = False,
    tells: bool = True,
    opened: Sequence[CheckpointDirectory] = (),
) -> Plan:
    """Return the plan with the folder of the run that its settings ask for. Call on all ranks.

    Args:
        weights_mark: Of the starting weights. It shows if the script goes on with its own model.
        look_ahead: Returns settings that are costly to find this early.
        trains_again: Whether the same trainer has already trained a run, as in a sweep.
        tells: Whether to say so if the choice is a new folder.
        opened: The plan's directories if they are open already, so that none is read again.

    Raises:
        `OtherRunError` if the user named the folder, and it holds another run.
    """
    if not plan.resume:
        return plan
    if look_ahead and is_in_question(plan, ranks):
        settings.ask(plan, look_ahead())

    def run_in(folder: Path) -> SavedRun | None:
        is_open = opened and folder == plan.folder
        return _saved_run(opened if is_open else _directories(plan, ranks, folder))

    folder = ranks.on_rank_zero(
        lambda: str(_choose(plan, run_in, weights_mark, trains_again, tells))
    )
    return replace(plan, folder=Path(folder), weights_mark=weights_mark)


def is_in_question(plan: Plan, ranks: Ranks) -> bool:
    """Whether settings that are still unknown could change the choice. Call on all ranks."""

    def decide() -> bool:
        run = _saved_run(_directories(plan, ranks, plan.home))
        is_one_of_several = _is_used(next(itertools.islice(_folders(plan), 1, None)))
        return is_one_of_several or bool(
            run and (run.made_here or run.has_no_steps_left(plan.settings) is not False)
        )

    return ranks.on_rank_zero(decide)


def unused_folder(plan: Plan, ranks: Ranks) -> Plan:
    """Return the plan with a folder that holds no run, for a trial of a search. On all ranks."""
    first = ranks.on_rank_zero(lambda: str(next(f for f in _folders(plan) if not _is_used(f))))
    return replace(plan, folder=Path(first))


def refusal(run: SavedRun, differences: Changes) -> OtherRunError:
    why = "that has finished" if run.ending else "that this process has trained"
    return OtherRunError(
        f"{run.location} holds a run {why}, with other settings: {listed_changes(differences)}. "
        "Give this run a folder of its own, or pass resume=False to train anew. To continue that "
        "run with the new settings, ask for more steps or epochs, in a new process."
    )


def _choose(
    plan: Plan,
    run_in: Callable[[Path], SavedRun | None],
    weights_mark: object,
    trains_again: bool,
    tells: bool,
) -> Path:
    asked = plan.settings
    has_named_folder = any(isinstance(c, CheckpointSaver) and c.save_folder for c in plan.callbacks)
    if has_named_folder or not (plan.has_default_folder or trains_again):
        run = run_in(plan.folder)
        if run and (differences := _why_other(run, asked, weights_mark, may_move=False)):
            raise refusal(run, differences)
        return plan.folder

    folders = list(itertools.takewhile(_is_used, _folders(plan)))
    runs = {folder: run_in(folder) for folder in folders}
    differing = {f: r.differences(asked, with_hints=True) for f, r in runs.items() if r}
    # As in an ensemble, or in a sweep over the initialization.
    taken = [f for f, r in runs.items() if r and r.is_of_another_model(asked, weights_mark)]
    differing |= {f: {"model/initialization": [None, None]} for f in taken if not differing[f]}
    same = [folder for folder, differences in differing.items() if not differences]
    # The newest first, since that is the run that a user who changes a setting is working on.
    free = [
        f
        for f, r in reversed(runs.items())
        if f not in taken and not (r and _why_other(r, asked, weights_mark, may_move=True))
    ]
    new = next(itertools.islice(_folders(plan), len(folders), None))
    folder = [*same, *free, new][0]
    if tells and folder == new and differing:
        other, differences = list(differing.items())[-1]
        warn(
            f"{other} holds another run ({listed_changes(differences)}). "
            f"That run is kept, and this one goes to {folder}."
        )
    return folder


def _why_other(run: SavedRun, asked: Settings, weights_mark: object, *, may_move: bool) -> Changes:
    """Return the differences that rule out a resume. A wrong guess costs more if it is an error."""
    differences = run.differences(asked, with_hints=may_move)
    is_over = run.has_no_steps_left(asked)
    # A loop that counts its own steps will never say how many it wants.
    if is_over or (is_over is None and may_move and run.ending and not run.ending.has_totals):
        return differences
    if run.made_here is None or run.made_here.weights_mark == weights_mark:
        return {}
    if may_move:
        return differences
    return settings.effective(differences) if run.made_here.has_ended else {}


def _folders(plan: Plan) -> Iterator[Path]:
    """Yield the folder that the script means, and then those for its further runs."""
    yield plan.home
    for number in itertools.count(2):
        beside = plan.home.with_name(f"{plan.home.name}-{number}")
        yield beside if plan.has_default_folder else plan.home / layout.TRIALS / f"{number:03d}"


def _is_used(folder: Path) -> bool:
    return layout.holds_run(folder) or (folder / layout.CHECKPOINTS).exists()


def _directories(plan: Plan, ranks: Ranks, folder: Path) -> list[CheckpointDirectory]:
    return directories_for(replace(plan, folder=folder), ranks)


def _saved_run(directories: Sequence[CheckpointDirectory]) -> SavedRun | None:
    try:
        for directory, (name, manifest, _) in newest_first(directories):
            if manifest:
                return SavedRun(directory.store.location(), manifest, directory.store.ending(name))
    except OSError:  # The resume that follows reports a folder that cannot be read.
        pass
    return None
