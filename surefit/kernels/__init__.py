"""The numerical parts of training: attention, losses, matrix multiplications, rounding and optimizers."""
