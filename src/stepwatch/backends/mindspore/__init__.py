"""The MindSpore backend. It imports no torch."""
