"""Memory estimates, and the commands that fit."""
