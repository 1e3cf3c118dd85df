"""Errors, the console, storage, the machine, flags and starting ranks. Nothing here imports torch at once."""
