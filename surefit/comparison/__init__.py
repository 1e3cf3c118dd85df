"""The parts of compare.py: other systems' answers, lm-eval's tasks, intervals, verdicts and the HTML page."""
