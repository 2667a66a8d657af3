"""Measurements inside a torch model, for the monitors that ask for them."""
