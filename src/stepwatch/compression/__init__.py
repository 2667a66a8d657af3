"""Pruning, quantization and distillation during training. Importing it imports no torch."""
