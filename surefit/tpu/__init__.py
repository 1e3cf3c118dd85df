"""The JAX side of train_tpu.py. Of its modules, only `rules` can be imported without JAX."""
