"""What watching costs, beside the bare step and the peers: `python -m benchmarks.cost`."""
