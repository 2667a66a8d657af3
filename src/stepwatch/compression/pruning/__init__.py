"""Holds chosen weights at zero."""
