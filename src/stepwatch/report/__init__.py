"""What a run folder says, as a verdict and as a page. Importing it imports no torch."""
