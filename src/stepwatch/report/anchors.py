"""The IDs of a page's elements. They hold none of the user's text, and last through a refresh."""

import xxhash

from stepwatch.api.records import Incident


def anchor(kind: str, identity: object) -> str:
    return f"{kind}-{xxhash.xxh64_hexdigest(ascii(identity).encode())[:12]}"


def incident_anchor(run: int, incident: Incident) -> str:
    # Trouble that the verdict infers moves on with the run, and has no evidence.
    is_moving = incident.kind in ("stall", "rise", "check") and not incident.evidence
    identity: tuple[object, ...] = incident[:6]
    if is_moving:
        identity = (incident.kind, incident.message * (incident.kind == "check"))
    return anchor("incident", (run, *identity))
