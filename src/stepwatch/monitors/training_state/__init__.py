"""`TrainingStateMonitor`, with MindFormers' configuration and tags."""
