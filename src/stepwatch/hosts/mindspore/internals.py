"""All that this host needs of MindSpore's private parts."""

from typing import Any

TRAIN = "_train"
"""Of the model: behind both `train` and `fit`. It enters the callbacks, and then runs the loop."""

LOOP = "_train_process"
"""Of the model: the epochs, outside dataset sink mode."""

PREPARE = "_exec_preprocess"
"""Of the model: gives the iterator that every epoch of one call goes on with."""

EVALUATE_IF_DUE = "_eval_during_train"
"""Of the model: after each epoch, also one that a stop has cut short."""

FIRST_STEP = "_global_step"
"""Of a dataset: what `set_init_step` sets, which cannot be taken back otherwise."""

SINK_LOOP = "_train_dataset_sink_process"
"""Of the model: the epochs in dataset sink mode."""


def training_network(model: Any) -> Any:
    return model._train_network


def users_network(model: Any) -> Any:
    return model._network
