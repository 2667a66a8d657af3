"""The private parts of `transformers.Trainer` that this adapter depends on."""

from typing import Any

CLIP = "_clip_grad_norm"
"""Unscales and clips the gradients. No hook runs between the last backward pass and this method."""

MEASURE = "_get_grad_norm"
"""Computes the gradient norm for the trainer's log, even when nothing is clipped."""

SAVE = "_save_checkpoint"
"""Writes a checkpoint. The `on_save` hook comes only afterwards."""

IS_NEW_BEST = "_determine_best_metric"
"""With `save_strategy="best"`, its result overrides a request to save."""

AFTER_STEP = "_maybe_log_save_evaluate"
"""Runs after each step and each epoch. No hook comes after it."""

EVALUATE = "_evaluate"
"""Evaluates during training, and also steps a scheduler that follows a metric."""

OUTPUT_DIR = "_get_output_dir"
"""Returns the folder that a checkpoint is saved in."""

SAVE_MODEL = "_save"
"""Writes a plain module's weights with safetensors, which rejects torchao tensors."""

LOAD_BEST = "_load_best_model"
"""Loads the best checkpoint, which must be a local folder."""


def data_parallel_size(trainer: Any) -> int:
    per_rank = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return max(1, int(trainer.get_total_train_batch_size(trainer.args) // per_rank))


def save_weights(trainer: Any, folder: str) -> None:
    """Save only the model. Without `_internal_call`, this would also push to the Hub."""
    trainer.save_model(folder, _internal_call=True)
