"""From logged values to rows that are the same on every rank."""
