"""Callbacks that protect a run from NaNs, spikes, hangs and slow ranks, or stop it early."""
