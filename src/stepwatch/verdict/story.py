"""An incident as a short story: what happened first, the cause, the samples and what to change."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stepwatch.api.records import Incident
from stepwatch.diagnosis.causes import cause_sentence
from stepwatch.run_folder.strict_json import restore_floats
from stepwatch.utils.messages import some
from stepwatch.verdict.incidents import cause_of, sentences, title_of

_MOST_SAMPLES, _MOST_PARAMETERS = 5, 5


class Story(NamedTuple):
    title: str
    sentences: list[str]
    sections: dict[str, list[str]]
    """The lines under each heading."""
    traceback: str = ""


def story_of(incident: Incident) -> Story:
    evidence, title = restore_floats(dict(incident.evidence)), title_of(cause_of(incident))
    if not isinstance(because := evidence.get("because"), str):
        code, trace = evidence.get("code"), evidence.get("traceback")
        line = {"Your line": [f"{evidence.get('line')}: {code}"]} if code else {}
        if cause_of(incident) == "lost_rank":
            line = {"Cause": ["Another rank had ended, or the network had failed."]}
        return Story(title, sentences(incident), line, trace if isinstance(trace, str) else "")
    cause, advice = cause_sentence(str(evidence.get("cause")), because), str(evidence.get("advice"))
    rest = incident._replace(message=incident.message.replace(cause, "").replace(advice, ""))
    timeline = [f"Step {at}: {what}." for at, what in _pairs(evidence, "timeline")]
    if evidence.get("rerun") == "same":
        timeline.append("A rerun of the step gave the same result, so the device is not to blame.")
    unchecked = evidence.get("not_checked")
    sections = {
        "In order": timeline,
        "Cause": [cause],
        "Samples, most suspect first": _samples(evidence),
        "Gradients, most suspect first": _parameters(evidence),
        "Not checked": [str(unchecked)] if unchecked else [],
        "What to change": [advice],
    }
    return Story(title, sentences(rest), {name: lines for name, lines in sections.items() if lines})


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
