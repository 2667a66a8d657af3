"""Everything that the author of a callback or a sink uses. It imports no engine."""
