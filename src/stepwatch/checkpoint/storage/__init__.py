"""Folders of checkpoints, on a file system or behind a URL."""
