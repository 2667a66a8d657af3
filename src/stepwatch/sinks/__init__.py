"""Places that metrics and incidents go, besides the run folder."""
