"""Files, rows, rendered text, tokens, cache, batches: data flows in that order, in NumPy."""
