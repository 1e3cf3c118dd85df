"""The numerical parts of the fast path."""
