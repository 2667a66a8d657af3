"""`stepwatch replay`: runs the guards' rules and the health checks over a past run's log."""
