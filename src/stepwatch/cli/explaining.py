"""`stepwatch explain`: tells each incident of a run as a short story."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stepwatch.api.records import Incident
from stepwatch.diagnosis.causes import cause_sentence
from stepwatch.run_folder.readers import read_incidents
from stepwatch.utils.errors import RunFolderError
from stepwatch.utils.messages import some
from stepwatch.verdict.incidents import as_incident, cause_of, sentences, title_of
from stepwatch.verdict.text import printable, section

_MOST_SAMPLES, _MOST_PARAMETERS = 5, 5


def explain(folder: Path, step: int | None) -> str:
    incidents = [as_incident(each) for each in read_incidents(folder)]
    if not incidents:
        return "This run has no incidents."
    chosen = [each for each in incidents if step is None or step in _steps_of(each)]
    if not chosen:
        steps = list(dict.fromkeys(each.step for each in incidents))
        raise RunFolderError(
            f"no incident concerns step {step}; there are some at {some(steps, 20)}"
        )
    stories, told = [], set()
    for incident in chosen:
        # A rollback shares its diagnosis with the divergence that led to it.
        diagnosis = incident.step, str(incident.evidence.get("because", id(incident)))
        stories.append(printable(_story(incident, is_retold=diagnosis in told)))
        told.add(diagnosis)
    return "\n\n".join(stories)


def _steps_of(incident: Incident) -> list[Any]:
    evidence = incident.evidence
    return [incident.step, *_listed(evidence, "steps"), *_listed(evidence, "repeated_steps")]


def _story(incident: Incident, *, is_retold: bool) -> Iterator[str]:
    evidence, message = incident.evidence, incident.message
    yield f"Step {incident.step:,}: {title_of(cause_of(incident))}"
    if not isinstance(because := evidence.get("because"), str):
        yield from (f"  {each}" for each in sentences(incident))
        yield from _indented(_crash(evidence))
        return
    cause, advice = cause_sentence(str(evidence.get("cause")), because), str(evidence.get("advice"))
    rest = incident._replace(message=message.replace(cause, "").replace(advice, ""))
    yield from (f"  {each}" for each in sentences(rest))
    if is_retold:
        return
    timeline = [f"Step {at}: {what}." for at, what in _pairs(evidence, "timeline")]
    if evidence.get("rerun") == "same":
        timeline.append("A rerun of the step gave the same result, so the device is not to blame.")
    unchecked = evidence.get("not_checked")
    yield from _indented(
        [
            *section("In order", timeline),
            *section("Cause", [cause]),
            *section("Samples, most suspect first", _samples(evidence)),
            *section("Gradients, most suspect first", _parameters(evidence)),
            *section("Not checked", [str(unchecked)] if unchecked else []),
            *section("What to change", [advice]),
        ]
    )


def _crash(evidence: Mapping[str, Any]) -> list[str]:
    code, trace = evidence.get("code"), evidence.get("traceback")
    lines = section("Your line", [f"{evidence.get('line')}: {code}"] if code else [])
    return [*lines, *trace.splitlines()] if isinstance(trace, str) else lines


def _samples(evidence: Mapping[str, Any]) -> list[str]:
    rows = [each for each in _listed(evidence, "samples") if isinstance(each, Mapping)]
    culprits, texts = evidence.get("culprits"), _listed(evidence, "sample_text")
    count = min(culprits, _MOST_SAMPLES) if type(culprits) is int and culprits else _MOST_SAMPLES
    lines = [_sample(each) for each in rows[:count]]
    for place, text in enumerate(texts[: len(lines)]):
        lines[place] += f": {text!r}" * bool(text)
    shown = [each.get("index") for each in rows[:count]]
    if others := [each for each in _listed(evidence, "suspect_samples") if each not in shown]:
        lines.append(f"Also in the step: {some(others, 16)}")
    return lines


def _sample(row: Mapping[str, Any]) -> str:
    where = (
        f"row {row.get('row')} of micro-batch {row.get('micro_batch')} on rank {row.get('rank')}"
    )
    if row.get("index") is not None:
        if row.get("base_index") is not None:
            where = f"index {row['base_index']} behind the Subset, {where}"
        where = f"Sample {row['index']} ({where})"
    elif row.get("place") is not None and type(row.get("epoch")) is int:
        where = f"Place {row['place']} of epoch {row['epoch'] + 1} ({where})"
    notes = [
        where[0].upper() + where[1:],
        *["NaN or Inf in its inputs"] * bool(row.get("nonfinite_input")),
    ]
    if isinstance(size := row.get("input_size"), int | float) and size >= 10:
        notes.append(f"inputs {size:,.0f} times the usual")
    if isinstance(gradient := row.get("gradient"), int | float):
        notes.append(f"gradient {_times(gradient)}")
    if earlier := _listed(row, "struck_before"):
        notes.append(f"also blamed at step {some(earlier)}")
    return ", ".join(notes)


def _parameters(evidence: Mapping[str, Any]) -> list[str]:
    ratios = evidence.get("times_usual_norm")
    ratios = ratios if isinstance(ratios, Mapping) else {}
    return [
        f"{name}: {_times(ratio)}" if isinstance(ratio := ratios.get(name), int | float) else name
        for name in map(str, _listed(evidence, "suspect_parameters")[:_MOST_PARAMETERS])
    ]


def _times(ratio: float) -> str:
    return f"{ratio:,.1f} times the usual" if ratio < float("inf") else "not finite"


def _listed(evidence: Mapping[str, Any], key: str) -> list[Any]:
    """A callback of the user's may have put anything under a key."""
    value = evidence.get(key)
    return value if isinstance(value, list) else []


def _pairs(evidence: Mapping[str, Any], key: str) -> list[list[Any]]:
    return [each for each in _listed(evidence, key) if isinstance(each, list) and len(each) == 2]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {each}" for each in lines]
