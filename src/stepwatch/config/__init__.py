"""From YAML files and dicts to callbacks and sinks."""
