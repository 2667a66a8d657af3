"""Quantization-aware training on torchao."""
