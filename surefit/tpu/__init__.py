"""The JAX side of train_tpu.py. Only `features` imports without JAX."""
