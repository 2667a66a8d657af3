"""How long a Composer run and its epochs are."""

import math
from typing import Any

from composer import TimeUnit

from stepwatch.core.clock import Clock
from stepwatch.core.exchange import gather_now
from stepwatch.core.host import Ranks


def is_after_last_batch(state: Any) -> bool:
    """Never in an epoch of unknown length."""
    length = state.dataloader_len
    return length is not None and length.value == state.timestamp.batch_in_epoch.value


def set_totals(clock: Clock, state: Any, data: Any, ranks: Ranks) -> None:
    """On all ranks, once a batch is loaded. Samples and tokens become steps at the rate so far."""
    unit, total = state.max_duration.unit, state.max_duration.value
    if unit is TimeUnit.EPOCH:
        clock.total_epochs = total
        return
    if unit is TimeUnit.BATCH:
        clock.total_steps = clock.step + total - state.timestamp.batch.value
        return
    done = state.timestamp.get(unit).value
    if done:
        per_step = done / int(state.timestamp.batch)
    else:
        is_samples = unit == TimeUnit.SAMPLE
        count = data.get_num_samples_in_batch if is_samples else data.get_num_tokens_in_batch
        per_step = sum(gather_now(ranks, count(state.batch)).values())
    if per_step:
        clock.total_steps = clock.step + math.ceil((total - done) / per_step)
