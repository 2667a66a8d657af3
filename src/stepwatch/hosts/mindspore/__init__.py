"""MindSpore's `Model`. Nothing here imports torch."""
