"""What must be identical in every surefit script."""
