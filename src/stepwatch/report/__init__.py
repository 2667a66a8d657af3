"""Turns a run folder into a verdict and an HTML report, without importing torch."""
