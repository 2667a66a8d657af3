"""Finds out why a step went wrong, for the guards' incidents."""
