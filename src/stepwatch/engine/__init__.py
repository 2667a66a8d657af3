"""Runs the steps, calls the hooks and delivers the metrics. It imports no framework."""
