"""The output of `stepwatch explain`."""

from collections.abc import Iterator
from pathlib import Path

from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import RunFolderError
from stepwatch.utils.messages import some
from stepwatch.verdict.glance import Glance
from stepwatch.verdict.incidents import as_incident, steps_of
from stepwatch.verdict.story import Story, story_of
from stepwatch.verdict.text import printable, section


def explain(folder: Path, step: int | None) -> str:
    incidents = [*map(as_incident, read_incidents(folder)), *Glance(folder).kills()]
    incidents.sort(key=lambda each: (each.step, each.time))
    if not incidents:
        return "This run has no incidents."
    chosen = [each for each in incidents if step is None or step in steps_of(each)]
    if not chosen:
        steps = list(dict.fromkeys(each.step for each in incidents))
        raise RunFolderError(
            f"no incident concerns step {step}; there are some at {some(steps, 20)}"
        )
    stories, told = [], set()
    for incident in chosen:
        story = story_of(incident)
        # A rollback shares its diagnosis with the divergence that led to it.
        diagnosis = incident.step, str(incident.evidence.get("because", id(incident)))
        lines = story.sentences if diagnosis in told else _lines(story)
        title = f"Step {incident.step:,}: {story.title}"
        stories.append(printable([title, *(f"  {each}" for each in lines)]))
        told.add(diagnosis)
    return "\n\n".join(stories)


def _lines(story: Story) -> Iterator[str]:
    yield from story.sentences
    for title, lines in story.sections.items():
        yield from section(title, lines)
    yield from story.traceback.splitlines()
