"""General helpers that know nothing about training."""
