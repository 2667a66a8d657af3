"""Composer's `Trainer`."""
