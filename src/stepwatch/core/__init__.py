"""The step engine and what it works with. Nothing here imports a framework."""
