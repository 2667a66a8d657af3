"""The adapter for Composer's `Trainer`."""
