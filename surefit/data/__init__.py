"""The data pipeline, in NumPy: files become rows, rendered text, tokens, a cache and then batches."""
