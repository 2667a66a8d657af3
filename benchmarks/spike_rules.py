"""Our spike and divergence rules beside published ones, on a folder of real training curves.

The folder has a CSV file for each curve, and an index.json that lists them:
`[{"name": ..., "events": [{"start": step, "end": step}, ...]}, ...]`. No curve may diverge.
Exits non-zero if our rules miss a target.
"""

import argparse
import json
import math
import statistics
import sys
from collections import deque
from pathlib import Path

from stepwatch.replay.alarms import find_alarms
from stepwatch.replay.columns import Columns
from stepwatch.replay.curves import read_curve

MAX_FALSE_PER_1000, MIN_FOUND, MAX_DELAY = 0.1, 0.9, 100
# An alarm this close to an event belongs to it, and alarms this close are one.
NEAR = 10
RISE_STEPS, RISES_PER_CURVE, FIRST_RISE = 200, 20, 200


def ours(points):
    return [alarm.step for alarm in find_alarms(points)]


def mean_plus_6_sd(points):
    """OLMo-core and Levanter: loss or norm, over 128 steps, armed at 64."""
    windows = deque(maxlen=128), deque(maxlen=128)
    for step, loss, norm, *_ in points:
        for window, value in zip(windows, (loss, norm), strict=True):
            if value is None:
                continue
            if len(window) >= 64:
                mean = sum(window) / len(window)
                deviation = math.dist(window, [mean] * len(window)) / math.sqrt(len(window) - 1)
                if value > mean + 6 * deviation:
                    yield step
            window.append(value)


def z_score(points):
    """ZClip: the norm against an exponential mean and variance, which take the clipped value."""
    norms = [(step, norm) for step, _, norm, *_ in points if norm is not None]
    if len(norms) > 25:
        first = [norm for _, norm in norms[:25]]
        mean, variance = statistics.fmean(first), statistics.pvariance(first)
        for step, norm in norms[25:]:
            z = (norm - mean) / (math.sqrt(variance) + 1e-6)
            if z > 2.5:
                yield step
                norm = mean + math.sqrt(variance) * 2.5**2 / z
            mean = 0.97 * mean + 0.03 * norm
            variance = 0.97 * variance + 0.03 * (norm - mean) ** 2


def three_times_the_mean(points):
    """Lightning: the loss, over 10 steps."""
    window = deque(maxlen=10)
    for step, loss, *_ in points:
        if window and loss > window[-1] and loss >= 3 * statistics.fmean(window):
            yield step
        else:
            window.append(loss)


def twice_the_mean_for_5_steps(points):
    """LLM Foundry's rule for spikes, at its shortest window."""
    window, streak = deque(maxlen=100), 0
    for step, loss, *_ in points:
        streak = streak + 1 if len(window) == 100 and loss >= 2 * statistics.fmean(window) else 0
        if streak > 4:
            yield step
        window.append(loss)


RULES = {
    "stepwatch": ours,
    "Mean + 6 sd (OLMo-core)": mean_plus_6_sd,
    "z-score of the norm (ZClip)": z_score,
    "3 times the mean loss (Lightning)": three_times_the_mean,
    "Twice the mean loss, 5 steps (LLM Foundry)": twice_the_mean_for_5_steps,
}


def episodes(steps):
    steps = list(steps)
    return [b for a, b in zip([-math.inf, *steps], steps, strict=False) if b - a > NEAR]


def delays(rule, points):
    """Steps until the first alarm that the rise causes, for rises spread over the curve."""
    room = len(points) - RISE_STEPS - FIRST_RISE
    for start in (FIRST_RISE + n * room // RISES_PER_CURVE for n in range(RISES_PER_CURVE)):
        before, during = points[max(0, start - 2000) : start], points[start : start + RISE_STEPS]
        raised = [
            each._replace(loss=each.loss * (1 + n / RISE_STEPS)) for n, each in enumerate(during)
        ]
        caused = set(rule(before + raised)) - set(rule(before + during))
        yield min(caused, default=math.inf) - during[0].step


def score(rule, curves):
    false = found = 0
    for points, events in curves.values():
        steps = list(rule(points))
        spans = [range(each["start"] - NEAR, each["end"] + NEAR + 1) for each in events]
        found += sum(any(step in span for step in steps) for span in spans)
        false += sum(not any(step in span for span in spans) for step in episodes(steps))
    return false, found, {name: list(delays(rule, points)) for name, (points, _) in curves.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    curves = {
        each["name"]: (read_curve(folder / f"{each['name']}.csv", Columns()).points, each["events"])
        for each in json.loads((folder / "index.json").read_text())
    }
    steps = sum(len(points) for points, _ in curves.values())
    events = sum(len(events) for _, events in curves.values())
    scores = {name: score(rule, curves) for name, rule in RULES.items()}

    print(f"{len(curves)} curves, {steps:,} steps, {events} events")
    print(
        f"| Rule | False alarms per 1,000 steps | Events found | Rises found in {MAX_DELAY} steps |"
    )
    print("|---" * 4 + "|")
    for name, (false, found, by_curve) in scores.items():
        waits = [wait for each in by_curve.values() for wait in each]
        in_time = sum(wait <= MAX_DELAY for wait in waits)
        rate = 1000 * false / steps
        print(f"| {name} | {rate:.3f} | {found} of {events} | {in_time} of {len(waits)} |")
    false, found, by_curve = scores["stepwatch"]
    for name, waits in by_curve.items():
        print(f"{name}: rises found after {statistics.median(waits)} steps, at worst {max(waits)}")
    return (
        1000 * false / steps > MAX_FALSE_PER_1000
        or found < MIN_FOUND * events
        or any(statistics.median(waits) > MAX_DELAY for waits in by_curve.values())
    )


if __name__ == "__main__":
    sys.exit(main())
