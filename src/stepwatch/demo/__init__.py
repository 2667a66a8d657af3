"""`stepwatch demo`: a small, real training run."""
