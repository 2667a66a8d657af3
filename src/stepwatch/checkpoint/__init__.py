"""Checkpoint folders, whatever their payload: commit, verification, retention, preemption."""
