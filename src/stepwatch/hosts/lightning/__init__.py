"""The host for Lightning, under both of its package names."""
