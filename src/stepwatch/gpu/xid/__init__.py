"""The errors that NVIDIA's driver reports."""
