"""Folders of checkpoints, on a file system or at a URL."""
