"""DeepSpeed's ZeRO, which keeps the gradients, the master weights and the update to itself."""
