"""What is known of a model: its family, config, weight files and adapters."""
