"""`stepwatch replay`: the spike rules, over a past run."""
