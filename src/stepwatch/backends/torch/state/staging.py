"""Copies tensors into reusable CPU buffers, and writes those as a distributed checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from stepwatch.api.ranks import Ranks
from stepwatch.backends.torch import weights
from stepwatch.backends.torch.state.buffer_pool import BufferPool
from stepwatch.engine.waiting import patiently_on_rank_zero


class Staging(DefaultSavePlanner):
    """`dcp.save` in two stages: the collectives and the copy happen now, and the writes later.

    If several ranks hold the same tensor, only the lowest of them copies and writes it.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._ranks = ranks
        self._layout: object = None
        self._plan = SavePlan([])
        self._plans: list[SavePlan] = []
        """Those of all ranks. Only rank 0 has them, and the metadata."""
        self._metadata = Metadata({})
        self._pool = BufferPool()
        self.copies: dict[str, Tensor] = {}

    @torch.no_grad()
    def stage(self, tensors: Mapping[str, Tensor]) -> None:
        layout = [
            (key, each.shape, each.dtype, getattr(each, "placements", None))
            for key, each in tensors.items()
        ]
        if self._ranks.gather(layout != self._layout or None):
            self._make_plans(tensors)
            self._layout = layout

        # A tied weight is copied once.
        pieces = {
            item.index.fqn: weights.local(tensors[item.index.fqn]) for item in self._plan.items
        }
        first_keys: dict[object, str] = {}
        stored_as = {
            key: first_keys.setdefault(
                (each.data_ptr(), each.shape, each.stride(), each.dtype), key
            )
            for key, each in pieces.items()
        }
        buffers = self._pool.buffers_like({key: pieces[key] for key in first_keys.values()})
        for key, buffer in buffers.items():
            buffer.copy_(pieces[key], non_blocking=pieces[key].is_cuda)
        self.copies = {key: buffers[first] for key, first in stored_as.items()}
        for device in {each.device for each in tensors.values() if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def write(self, folder: Path) -> list[list[Any]]:
        """Write this rank's items, and return where each one went, for `finish`."""
        if not (plan := self._plan).items:
            return []
        places = {
            each.index: each.storage_data
            for each in self._writer(folder).write_data(plan, self).wait()
        }
        return [
            [place.relative_path, place.offset, place.length]
            for place in (places[item.index] for item in plan.items)
        ]

    def finish(self, folder: Path, places_by_rank: Sequence[Sequence[Sequence[Any]]]) -> None:
        results = [
            [_result(item.index, *place) for item, place in zip(plan.items, places, strict=True)]
            for plan, places in zip(self._plans, places_by_rank, strict=True)
        ]
        self._writer(folder).finish(self._metadata, results)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.copies[write_item.index.fqn]

    def _make_plans(self, tensors: Mapping[str, Tensor]) -> None:
        """Only rank 0 sees all ranks' plans. On a thousand ranks, they take a minute to merge."""
        ranks = self._ranks
        self.set_up_planner(dict(tensors), is_coordinator=ranks.rank == 0)
        own: list[Any] = [self.create_local_plan()]
        self.state_dict = {}
        gathered = [] if ranks.rank else own * ranks.world_size
        if ranks.world_size > 1:
            dist.gather_object(own[0], gathered or None)

        def merge() -> None:
            plans, self._metadata = self.create_global_plan(gathered)
            self._metadata.planner_data = {}  # With `None`, torch 2.7's `dcp_to_torch_save` fails.
            self._plans = self._writer(Path()).prepare_global_plan(plans)

        patiently_on_rank_zero(ranks, merge)
        own = self._plans[:1] or [None]
        if ranks.world_size > 1:
            dist.scatter_object_list(own, self._plans or None)
            ranks.barrier()  # Forking a loader's workers right after that collective can hang.
        self._plan = own[0]

    def _writer(self, folder: Path) -> FileSystemWriter:
        # The commit syncs the files.
        writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(self._ranks.rank == 0)
        return writer


def _result(index: MetadataIndex, path: str, offset: int, length: int) -> WriteResult:
    return WriteResult(index, length, _StorageInfo(path, offset, length))
