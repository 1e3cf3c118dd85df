"""The code that must be identical in every surefit script. Scripts call the modules at this level."""

__version__ = "0.3.0"
