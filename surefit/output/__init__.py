"""A run's output folder: which run owns it, its checkpoints, the exported model and the logs."""
