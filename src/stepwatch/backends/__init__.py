"""The protocols of `api/host.py`, implemented for each framework."""
