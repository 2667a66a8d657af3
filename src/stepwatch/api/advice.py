"""Phrases of advice that depend on the trainer. Each trainer's `Host.advice` has its own words."""

from collections.abc import Mapping

LEARNING_RATE = "`lr=`"
STEP_SCHEDULER = "call `scheduler.step()` after every update"
CLIP = "clip the gradients"
SPLIT_DATA = "Pass `sampler=DistributedSampler(dataset)`"
DROP_LAST = "Pass `drop_last=True` to the loader"
COUNT_SAMPLES = "Give SpeedMonitor a count_samples function"
SHOW_BATCH = "stepwatch did not see it"
KEEP_STATE = "keep it in a callback"
KEEP_SCHEDULER = "Give the scheduler to the trainer"


def worded(text: str, words: Mapping[str, str]) -> str:
    for phrase, own in words.items():
        text = text.replace(phrase, own)
    return text
