"""Lets `Trainer.save_model` write a plain module whose weights have been quantized."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.utils import WEIGHTS_NAME

from stepwatch.compression.quantization.recognition import is_torchao_tensor
from stepwatch.hosts.pytorch import wrappers


def save_quantized(
    trainer: Any,
    save: Callable[..., None],
    output_dir: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    model = wrappers.unwrap(trainer.model)
    is_quantized = any(map(is_torchao_tensor, model.parameters()))
    if not is_quantized or hasattr(model, "save_pretrained"):
        save(output_dir, *args, **kwargs)
    elif trainer.args.should_save:
        folder = Path(output_dir or trainer.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), folder / WEIGHTS_NAME)
        if trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(folder)
