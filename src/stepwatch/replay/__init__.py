"""`stepwatch replay`: runs the spike rules over the log of a past run."""
