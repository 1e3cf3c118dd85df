"""The output folder: whose it is, its checkpoints, the export and the logs."""
