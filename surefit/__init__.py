"""What must be identical in every surefit script."""

__version__ = "0.2.0.dev0"
