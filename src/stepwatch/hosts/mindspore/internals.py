"""All that this host needs of MindSpore's private parts."""

from typing import Any

TRAIN = "_train"
"""Of the model: behind both `train` and `fit`. It enters the callbacks, and then runs the loop."""

LOOP = "_train_process"
"""Of the model: the epochs, outside dataset sink mode."""

PREPARE = "_exec_preprocess"
"""Of the model: gives the iterator that every epoch of one call goes on with."""

EVALUATE = ("eval", "_eval_in_fit")
"""Of the model: the methods that enter the callbacks for an evaluation."""

EVALUATE_IF_DUE = "_eval_during_train"
"""Of the model: after each epoch, also one that a stop has cut short."""

FIRST_STEP = "_global_step"
"""Of a dataset: what `set_init_step` sets, which cannot be taken back otherwise."""

GRAPH_KEY = "_create_time"
"""Of a cell: part of the key under which its compiled graph is kept."""


def training_network(model: Any) -> Any:
    return model._train_network


def users_network(model: Any) -> Any:
    return model._network


def unregistered(cell: Any, name: str, parameter: Any) -> None:
    """Give a cell a parameter that its graph can write, and that no checkpoint will hold."""
    vars(cell)[name] = parameter
