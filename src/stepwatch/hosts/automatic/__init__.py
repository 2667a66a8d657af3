"""What `stepwatch run` does inside a program that knows nothing of stepwatch."""
