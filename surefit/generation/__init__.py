"""The flags, inputs and scores of generate.py."""
