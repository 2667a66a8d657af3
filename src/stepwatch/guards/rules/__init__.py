"""The rules that detect spikes and divergences. `SpikeGuard` and `stepwatch replay` share them."""
