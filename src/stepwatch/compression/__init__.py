"""Pruning, quantization and distillation during training. Importing this does not import torch."""
