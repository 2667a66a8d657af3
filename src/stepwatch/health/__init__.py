"""`HealthCheck`: finds silent bugs and ruined runs."""
