"""Exports a checkpoint's weights as one safetensors file, whichever torch trainer wrote it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from stepwatch.backends.torch.state import plain_data, safe_dcp
from stepwatch.backends.torch.state.other_weights import read_weights
from stepwatch.checkpoint.inspection import latest_weights
from stepwatch.checkpoint.manifest import DELIVERED_WEIGHTS, SCORED_WEIGHTS
from stepwatch.checkpoint.storage.locations import locate
from stepwatch.checkpoint.storage.store import Entry, Store
from stepwatch.utils.errors import CheckpointError
from stepwatch.utils.files import atomic_write
from stepwatch.utils.messages import warn

# The model's key prefix in a distributed checkpoint of Watch, Lightning, Hugging Face and Composer.
_MODEL_PREFIXES = ("model/", "state_dict.", "model.", "state.model.")


def export(checkpoint: str, out: Path) -> int:
    """Export a checkpoint, or the newest one in a folder, and return the number of tensors."""
    with tempfile.TemporaryDirectory() as scratch:
        found = locate(checkpoint, Path(scratch))
        # Of a run, the user means its result. Of one checkpoint, the weights that got its score.
        overlays = (
            [SCORED_WEIGHTS, DELIVERED_WEIGHTS] if found else [DELIVERED_WEIGHTS, SCORED_WEIGHTS]
        )
        if found is None and (newest := latest_weights(checkpoint)):
            found = locate(newest, Path(scratch))
            found = found and _delivered(*found)
        if found is None:
            raise CheckpointError(f"{checkpoint} is not a stepwatch checkpoint")
        store, entry = found
        if (fault := store.fetch(entry)) or entry.manifest is None:
            raise CheckpointError(f"{checkpoint} is damaged: {fault}")
        if entry.manifest.host == "MindSpore":
            raise CheckpointError(
                f"{checkpoint} is a MindSpore checkpoint. Use mindspore.load_checkpoint to read "
                f"{entry.manifest.entry}, or mindspore.ckpt_to_safetensors to convert it."
            )
        folder = store.local_folder(entry.name)
        tensors = _weights(folder / entry.manifest.entry)
        if overlay := next((folder / name for name in overlays if (folder / name).exists()), None):
            _replace(tensors, overlay, entry.manifest.tied)
        for alias, name in entry.manifest.tied.items():
            if name in tensors or alias in tensors:
                tensors[alias] = tensors[name] = tensors[name if name in tensors else alias]
        _write(tensors, out)
    return len(tensors)


def _delivered(store: Store, entry: Entry) -> tuple[Store, Entry]:
    """Return the checkpoint that the trainer loaded when the run ended, or else `entry`."""
    ending, last = store.ending(entry.name), entry.manifest
    for each in store.entries() if ending and last else ():
        found = each.manifest and (each.manifest.run_id, each.manifest.step)
        if ending and last and found == (last.run_id, ending.weights_of_step):
            return store, each
    return store, entry


def _replace(tensors: dict[str, Tensor], path: Path, tied: Mapping[str, str]) -> None:
    other = read_weights(path)
    for name in other:
        if f"{name}_orig" in tensors:  # Its pruning was made permanent.
            tensors[name] = tensors.pop(f"{name}_orig")
            tensors.pop(f"{name}_mask", None)
    other |= {alias: other[name] for alias, name in tied.items() if name in other}
    if not other.keys() & tensors.keys():
        warn(f"the weights in {path} have other names than the trainer's, and are not exported")
    tensors.update({name: other[name] for name in other.keys() & tensors.keys()})


def _weights(path: Path) -> dict[str, Tensor]:
    if path.is_file():
        saved = plain_data.read_tensors(path)
        state = saved["state_dict"] if "state_dict" in saved else saved["state"]["model"]
        return {
            name.replace("_orig_mod.", ""): v for name, v in state.items() if isinstance(v, Tensor)
        }
    if files := sorted(path.glob("*.safetensors")):
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    for metadata in sorted(path.rglob(safe_dcp.METADATA)):
        saved = safe_dcp.tensor_metadata(metadata.parent)
        for prefix in _MODEL_PREFIXES:
            tensors = {
                k: safe_dcp.empty_like(each) for k, each in saved.items() if k.startswith(prefix)
            }
            if tensors:
                safe_dcp.load_into(tensors, metadata.parent)
                return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    if (path / "zero_to_fp32.py").exists():
        raise CheckpointError(
            f"{path} has only DeepSpeed's partitions. Run the zero_to_fp32.py in it to join them."
        )
    if (path / "pytorch_model.bin").exists():
        return dict(plain_data.read_tensors(path / "pytorch_model.bin"))
    raise CheckpointError(f"found no weights in {path}")


def _write(tensors: dict[str, Tensor], out: Path) -> None:
    seen: set[int] = set()
    for name, tensor in tensors.items():
        # safetensors refuses tensors that share memory.
        if tensor.untyped_storage().data_ptr() in seen or not tensor.is_contiguous():
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
        seen.add(tensor.untyped_storage().data_ptr())
    try:
        with atomic_write(out) as staged:
            save_file(tensors, staged, metadata={"format": "pt"})
    except Exception as error:
        raise CheckpointError(f"cannot write {out}: {error}") from None
