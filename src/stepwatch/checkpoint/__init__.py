"""Checkpoints for every trainer: saving, verification, retention, resuming and preemption."""
