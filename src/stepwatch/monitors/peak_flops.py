"""The dense peak FLOP/s of accelerators. Makers' headline figures are mostly sparse, so double."""

import re
from typing import NamedTuple

_TITAN = "pytorch/torchtitan, tools/utils.py"
_ML_ENGINEERING = "stas00/ml-engineering, compute/accelerator"
_LIGHTNING = "Lightning's throughput table"
_COMPOSER = "Composer's speed monitor"
_SECOND_HAND = "public MFU tables (second hand)"

_HALF = ("bfloat16", "float16")


class Peak(NamedTuple):
    words: str
    """All of these stand in the device's name as whole words: an L4 is no L40, an H20 no H200."""
    tflops: float
    source: str
    dtypes: tuple[str, ...] = _HALF


# The first match counts, so a variant stands before its family.
PEAKS = (
    Peak("GB300", 2500, _TITAN),
    Peak("GB200", 2500, _TITAN),
    Peak("B300", 2250, _TITAN),
    Peak("B200", 2250, _TITAN),
    Peak("GH200", 989, _ML_ENGINEERING),
    Peak("H200 NVL", 835, f"half the sparse figure in {_LIGHTNING}"),
    Peak("H200", 989, _TITAN),
    Peak("H100 NVL", 835, _TITAN),
    Peak("H100 PCIE", 756, _TITAN),
    Peak("H100", 989, _TITAN),
    Peak("H20", 148, f"{_TITAN}, from a press report"),
    Peak("A100", 312, _TITAN),
    Peak("L40S", 362, _TITAN),
    Peak("L40", 181, _LIGHTNING),
    Peak("L4", 121, _LIGHTNING),
    Peak("RTX A6000", 154.85, _TITAN),
    Peak("A10", 125, _COMPOSER),
    Peak("A40", 149.7, _SECOND_HAND),
    Peak("A30", 165, _SECOND_HAND),
    Peak("RTX 5090", 209.5, _SECOND_HAND),
    Peak("RTX 4090", 165.2, _SECOND_HAND),
    Peak("RTX 3090", 71, _SECOND_HAND),
    Peak("MI355X", 2500, _TITAN),
    Peak("MI325X", 1300, _TITAN),
    Peak("MI300X", 1300, _TITAN),
    Peak("MI250X", 191.5, f"{_TITAN}; a card shows as two devices"),
    Peak("V100 SXM2", 125, _COMPOSER, ("float16",)),
    Peak("T4", 65, _COMPOSER, ("float16",)),
)

# Slices and relatives that share a name with a listed device, but not its peak.
_OTHER_DEVICE = {"MIG", "LAPTOP", "TI", "D"}


def peak_flops(device_name: str, dtype: str) -> float | None:
    """FLOP/s of one device in `dtype`, or `None` where the table does not say."""
    words = set(re.split(r"[^A-Z0-9]+", device_name.upper()))
    peak = next((peak for peak in PEAKS if words.issuperset(peak.words.split())), None)
    if peak is None or dtype not in peak.dtypes or words & _OTHER_DEVICE:
        return None
    return peak.tflops * 1e12
