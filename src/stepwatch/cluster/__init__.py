"""What stepwatch asks of Slurm and torchrun."""
