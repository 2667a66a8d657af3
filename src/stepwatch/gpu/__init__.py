"""Diagnostics for the GPU and the process around it."""
