"""`observe`: stepwatch for a loop that stays as it is."""
