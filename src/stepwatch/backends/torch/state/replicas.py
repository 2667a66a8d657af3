"""Finds the state that is a rank's own, so that only what all ranks share is stored once."""

from collections.abc import Mapping

import xxhash

from stepwatch.api.ranks import Ranks


def unlike_rank_zero(checksums: Mapping[str, str], ranks: Ranks) -> set[str]:
    """Return the keys for which rank 0 has another checksum, or none. Call on all ranks."""
    short = {key: _hash(f"{key} {each}") for key, each in checksums.items()}
    if len(set(ranks.gather(_hash("".join(short.values()))).values())) == 1:
        return set()
    first = set(ranks.gather(list(short.values()) if ranks.rank == 0 else None)[0])
    return {key for key, each in short.items() if each not in first}


def _hash(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode("utf-8", "replace"))
