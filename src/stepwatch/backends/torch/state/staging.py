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

from stepwatch.api.host import Ranks
from stepwatch.backends.torch import weights


class Staging(DefaultSavePlanner):
    """`dcp.save` in two stages: the collectives and the copy happen now, and the writes later.

    If several ranks hold the same tensor, only the lowest of them copies and writes it.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._ranks = ranks
        self._layout: object = None
        self._plans: list[SavePlan] = []
        self._metadata = Metadata({})
        self._pool: dict[object, Tensor] = {}
        self.copies: dict[str, Tensor] = {}

    @torch.no_grad()
    def stage(self, tensors: Mapping[str, Tensor]) -> None:
        layout = [
            (key, each.shape, each.dtype, getattr(each, "placements", None))
            for key, each in tensors.items()
        ]
        if self._ranks.gather(layout != self._layout or None):
            self._plan(tensors)
            self._layout = layout

        pool: dict[object, Tensor] = {}
        by_memory, self.copies = {}, {}
        for item in self._plans[self._ranks.rank].items:
            key = item.index.fqn
            piece = weights.local(tensors[key])
            memory = (piece.data_ptr(), piece.shape, piece.stride(), piece.dtype)
            if memory not in by_memory:  # A tied weight is copied once.
                kind = (key, piece.shape, piece.dtype)
                buffer = self._pool.get(kind)
                if buffer is None:
                    buffer = torch.empty(
                        piece.shape, dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda
                    )
                by_memory[memory] = pool[kind] = buffer.copy_(piece, non_blocking=piece.is_cuda)
            self.copies[key] = by_memory[memory]
        # A weights-only save must not free the buffers that the next full save needs.
        self._pool = self._pool | pool if pool.keys() <= self._pool.keys() else pool
        for device in {each.device for each in tensors.values() if each.is_cuda}:
            torch.cuda.current_stream(device).synchronize()

    def write(self, folder: Path) -> list[list[Any]]:
        """Write this rank's items, and return where each one went, for `finish`."""
        plan = self._writer(folder).prepare_global_plan(self._plans)[self._ranks.rank]
        if not plan.items:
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

    def _plan(self, tensors: Mapping[str, Tensor]) -> None:
        self.set_up_planner(dict(tensors), is_coordinator=self._ranks.rank == 0)
        plans: list[Any] = [self.create_local_plan()] * self._ranks.world_size
        self.state_dict = {}
        if self._ranks.world_size > 1:
            dist.all_gather_object(plans, plans[0])
        self._plans, self._metadata = self.create_global_plan(plans)
        self._metadata.planner_data = {}  # With `None`, torch 2.7's `dcp_to_torch_save` fails.

    def _writer(self, folder: Path) -> FileSystemWriter:
        # The commit syncs the files.
        writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        writer.set_up_storage_writer(self._ranks.rank == 0)
        return writer


def _result(index: MetadataIndex, path: str, offset: int, length: int) -> WriteResult:
    return WriteResult(index, length, _StorageInfo(path, offset, length))
