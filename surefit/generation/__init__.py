"""Have models answer rows, and write the answers to files, for generate.py and compare.py."""
