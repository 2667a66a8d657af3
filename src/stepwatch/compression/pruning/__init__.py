"""Pruning: modifiers that keep selected weights at zero."""
