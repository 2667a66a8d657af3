"""Finds a hang from outside the process that hangs."""
