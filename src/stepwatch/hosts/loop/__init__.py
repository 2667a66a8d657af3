"""The host for a plain PyTorch loop."""
