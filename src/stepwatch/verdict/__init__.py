"""Reads a run folder, and says whether the run is healthy."""
