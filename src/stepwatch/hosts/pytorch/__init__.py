"""The host protocols for torch, shared by every host that trains with it."""
