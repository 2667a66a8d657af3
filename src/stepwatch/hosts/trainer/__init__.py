"""What the adapters for all trainers share."""
