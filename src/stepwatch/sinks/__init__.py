"""The built-in sinks, which send metrics and incidents to places besides the run folder."""
