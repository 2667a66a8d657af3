"""Saving and loading tensors, random generators and the position in the data."""
