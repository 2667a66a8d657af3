"""Follows updates that the user's own code makes, in `observe` and in Lightning's manual mode."""
