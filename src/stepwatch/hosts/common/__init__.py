"""Code that the adapters of all trainers share."""
