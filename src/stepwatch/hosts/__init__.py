"""The adapters between each trainer and the engine. No other code imports a trainer."""
