"""`diagnose.py --self_test`. The test suite uses the same tiny models, reference and comparisons."""
