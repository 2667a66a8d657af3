"""The meaning and default action of each Xid, from NVIDIA's catalogue for Ampere and later."""

import re
from typing import Literal, NamedTuple

from stepwatch.gpu.driver import RECOVERY_CHANGED
from stepwatch.gpu.xid.parsing import XidError


class Entry(NamedTuple):
    meaning: str
    action: Literal["warn", "stop"]
    advice: str
    corrupts_state: bool = False
    """Whether the state on the device may be corrupt or lost, so that it must not be saved."""


_CODE_FIRST = "Suspect the code before the hardware: run it under compute-sanitizer."
_RESET = "Reset the GPU before it is used again, and contact the vendor's support."
_RESET_FIRMWARE = "Reset the GPU, and check the driver and its firmware."

CATALOGUE = {
    13: Entry("graphics engine exception", "warn", _CODE_FIRST),
    31: Entry("GPU page fault, usually an illegal address", "warn", _CODE_FIRST),
    43: Entry("channel stopped", "warn", "It needs no action, and often follows an Xid 13."),
    45: Entry(
        "clean-up after an earlier error or a kill",
        "warn",
        "Act on the Xid that came with it. If there is none, restart Fabric Manager.",
    ),
    48: Entry(
        "double-bit ECC error",
        "stop",
        "With an Xid 63 or 64, drain the node and reset the GPU; otherwise run field diagnostics.",
        corrupts_state=True,
    ),
    62: Entry("micro-controller halted", "stop", _RESET),
    63: Entry("row remap recorded", "warn", "It takes effect at the GPU's next reset."),
    64: Entry("row remap failed", "stop", f"Drain the node. {_RESET}"),
    74: Entry("NVLink error", "stop", "A reset or a reboot clears it. Contact the vendor."),
    79: Entry("the GPU fell off the bus", "stop", "Reboot the node.", corrupts_state=True),
    92: Entry("many single-bit ECC errors", "warn", "They were corrected. Contact the vendor."),
    94: Entry(
        "contained memory error",
        "stop",
        "Restart the job. Other processes are not affected, so the GPU can be reset later.",
        corrupts_state=True,
    ),
    95: Entry("uncontained memory error", "stop", "Reset the GPU.", corrupts_state=True),
    109: Entry("context-switch timeout", "stop", _RESET),
    119: Entry("GSP call timed out", "stop", _RESET_FIRMWARE),
    120: Entry("GSP error", "stop", _RESET_FIRMWARE),
    140: Entry("unrecovered ECC error", "stop", _RESET, corrupts_state=True),
}
_NEW_RECOVERY = re.compile(r"to 0x([0-9a-fA-F]+) \(([^)]*)\)")


def look_up(error: XidError) -> Entry:
    if error.code == RECOVERY_CHANGED:
        found = _NEW_RECOVERY.search(error.text)
        if found and int(found[1], 16):
            return Entry("the GPU needs recovery", "stop", f"The driver asks for: {found[2]}.")
        advice = "No recovery is needed now." if found else "`nvidia-smi -q` shows the new action."
        return Entry("recovery action changed", "warn", advice)
    return CATALOGUE.get(error.code) or Entry(
        "not in stepwatch's table", "warn", "Look it up at docs.nvidia.com/deploy/xid-errors."
    )
