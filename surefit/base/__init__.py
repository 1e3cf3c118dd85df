"""Errors, printing, storage, hardware, flags and starting ranks. Importing these never imports torch."""
