"""The host for `transformers.Trainer`."""
