"""Finds out which ranks see the same folder, and divides files between those that do."""

import contextlib
import heapq
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stepwatch.api.ranks import Ranks
from stepwatch.utils.errors import CheckpointError, describe


class Disks(NamedTuple):
    """`groups` lists the ranks of each disk, in order."""

    rank: int
    groups: Sequence[Sequence[int]]

    @classmethod
    def shared_by(cls, ranks: Ranks) -> "Disks":
        return cls(ranks.rank, [range(ranks.world_size)])

    @classmethod
    def find(cls, folder: Path, ranks: Ranks) -> "Disks":
        """Call on all ranks. On each disk, exactly one of them manages to create a file."""
        if ranks.world_size == 1:
            return cls.shared_by(ranks)
        probe = folder / ranks.on_rank_zero(lambda: f".stepwatch-probe-{uuid.uuid4().hex}")
        fault = None
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError), probe.open("x") as file:
                file.write(str(ranks.rank))
        except OSError as error:
            fault = f"rank {ranks.rank} cannot write to {folder} ({describe(error)})"
        if faults := ranks.gather(fault):
            raise CheckpointError(min(faults.items())[1])
        creator = int(probe.read_text())
        groups: dict[int, list[int]] = {}
        for rank, each in ranks.gather(creator).items():
            groups.setdefault(each, []).append(rank)
        if creator == ranks.rank:
            probe.unlink()
        return cls(ranks.rank, list(groups.values()))

    @property
    def are_one(self) -> bool:
        return len(self.groups) == 1

    @property
    def peers(self) -> Sequence[int]:
        return next(group for group in self.groups if self.rank in group)

    @property
    def is_leader(self) -> bool:
        return self.rank == self.peers[0]

    def share(self, sizes: Mapping[str, int]) -> list[str]:
        """Return this rank's part of its disk's files. The largest go to those with least to do."""
        loads, own = [(0, rank) for rank in self.peers], []
        for path in sorted(sizes, key=lambda each: (-sizes[each], each)):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + sizes[path] + 1, rank))
            own += [path] * (rank == self.rank)
        return own
