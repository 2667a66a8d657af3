"""Access to a torch model's modules and tensors, however it is wrapped or sharded."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stepwatch.backends.torch import weights, wrappers
from stepwatch.utils.imports import is_instance


class TorchLayers:
    def __init__(self, model: nn.Module, world_size: int) -> None:
        self._model = model
        self._world_size = world_size
        self.why_not_replaceable: str | None = None
        if any(map(wrappers.is_dtensor, model.parameters())):
            self.why_not_replaceable = "the model is sharded"
        elif any(map(is_adapted, model.modules())):
            self.why_not_replaceable = "PEFT could not merge its adapters into integer weights"

    def modules(self, model: nn.Module | None = None) -> dict[str, Any]:
        self.settle()
        return dict(wrappers.named_modules(self._model if model is None else model))

    def settle(self) -> None:
        weights.reshard(self._model)

    def state(self) -> dict[str, Any]:
        self.settle()
        model = wrappers.unwrap(self._model)
        return {wrappers.bare_key(model, key): each for key, each in model.state_dict().items()}

    def is_sharded(self, tensor: Tensor) -> bool:
        return wrappers.is_dtensor(tensor)

    def local(self, tensor: Tensor) -> Tensor:
        return weights.local(tensor.detach())

    def copies(self, tensor: Any) -> int:
        if not self.is_sharded(tensor):
            return self._world_size
        cuts = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return self._world_size // int(math.prod(n for n, how in cuts if not how.is_replicate()))

    def whole(self, tensor: Any) -> Tensor:
        held = tensor.detach()
        whole: Tensor = held.full_tensor() if self.is_sharded(tensor) else held
        return whole

    def part_of(self, whole: Tensor, like: Any) -> Tensor:
        if self.is_sharded(like):
            whole = shard_of(whole, like)
        return whole.to(self.local(like).device)

    def note_quantization(self, configs: Mapping[str, Any]) -> None:
        note_quantization(self.modules(), configs)


def shard_of(whole: Tensor, like: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    spread = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return spread.to_local().clone()


def is_pretrained(module: object) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_adapted(module: object) -> bool:
    return is_instance(module, "peft.peft_model", "PeftModel")


def note_quantization(modules: Mapping[str, Any], configs: Mapping[str, Any]) -> None:
    """Give each Hugging Face model a quantizer, or `save_pretrained` fails on torchao tensors."""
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
