"""Callbacks that stop a run from ruining itself."""
