"""Snapshots of the CUDA allocator."""
