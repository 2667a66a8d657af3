"""The adapter for MindSpore's `Model`. Nothing here imports torch."""
