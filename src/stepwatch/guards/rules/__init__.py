"""What counts as a spike or a divergence. Plain arithmetic, for live runs and past ones."""
