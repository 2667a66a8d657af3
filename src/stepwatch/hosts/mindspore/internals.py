"""The private parts of MindSpore that this adapter depends on.

The constants name methods of the `Model`, unless they say otherwise.
"""

from typing import Any

TRAIN = "_train"
"""Implements both `train` and `fit`. It enters the callbacks, and then runs the loop."""

LOOP = "_train_process"
"""Runs the epochs, outside dataset sink mode."""

PREPARE = "_exec_preprocess"
"""Returns the iterator that all epochs of one call share."""

EVALUATE_IF_DUE = "_eval_during_train"
"""Runs after each epoch, even an epoch that a stop has ended early."""

FIRST_STEP = "_global_step"
"""The dataset attribute that `set_init_step` sets. There is no public way to reset it."""

SINK_LOOP = "_train_dataset_sink_process"
"""Runs the epochs in dataset sink mode."""


def training_network(model: Any) -> Any:
    return model._train_network


def users_network(model: Any) -> Any:
    return model._network
