"""All that this host needs of the `Trainer`'s private parts."""

from typing import Any

CLIP = "_clip_grad_norm"
"""Unscales and clips. No hook lies between the last backward pass and this."""

MEASURE = "_get_grad_norm"
"""Takes the norm for the trainer's log, also where nothing is clipped."""

SAVE = "_save_checkpoint"
"""`on_save` comes only after the checkpoint is written."""

IS_NEW_BEST = "_determine_best_metric"
"""With `save_strategy="best"`, its result overrules a request to save."""

AFTER_STEP = "_maybe_log_save_evaluate"
"""Follows each step and each epoch. No hook comes after it."""

EVALUATE = "_evaluate"
"""An evaluation as training makes it, which also steps a scheduler that follows a metric."""

OUTPUT_DIR = "_get_output_dir"
"""Where a save goes."""

SAVE_MODEL = "_save"
"""Writes a plain module's weights with safetensors, which takes no torchao tensor."""

LOAD_BEST = "_load_best_model"
"""Needs the best checkpoint as a local folder."""


def data_parallel_size(trainer: Any) -> int:
    per_rank = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return max(1, int(trainer.get_total_train_batch_size(trainer.args) // per_rank))


def save_weights(trainer: Any, folder: str) -> None:
    """A user's own call of `save_model` would also push to the Hub."""
    trainer.save_model(folder, _internal_call=True)
