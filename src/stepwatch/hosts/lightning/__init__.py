"""The adapter for Lightning, under both of its package names."""
