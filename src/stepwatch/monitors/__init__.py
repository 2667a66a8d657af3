"""Callbacks that measure training without changing it."""
