"""Lets a transformers model, in any host, save and reload the weights that we have quantized."""

from collections.abc import Mapping
from typing import Any

from stepwatch.core.imports import is_instance


def is_pretrained(module: object) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_adapted(module: object) -> bool:
    return is_instance(module, "peft.peft_model", "PeftModel")


def note_quantization(modules: Mapping[str, Any], configs: Mapping[str, Any]) -> None:
    """Without a quantizer of its own, `save_pretrained` fails on torchao's tensors."""
    marked: list[str] = []
    for name, module in modules.items():
        prefix = f"{name}." if name else ""
        if not is_pretrained(module) or prefix.startswith(tuple(marked)):
            continue
        marked.append(prefix)
        own = {
            layer.removeprefix(prefix): config
            for layer, config in configs.items()
            if layer.startswith(prefix)
        }
        if own:
            _give_quantizer(module, own)


def _give_quantizer(model: Any, configs: dict[str, Any]) -> None:
    from torchao.quantization import FqnToConfig
    from transformers import TorchAoConfig
    from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer

    config = TorchAoConfig(FqnToConfig(configs), modules_to_not_convert=[])
    model.config.quantization_config = config
    model.hf_quantizer = TorchAoHfQuantizer(config)
