"""Preludes that interrupt a run at a chosen moment."""

import os

import torch

from surefit.run import Run


def signal_in_step(step, number):
    """Only the last rank is signalled: the others must learn of it."""
    original = Run.log

    def log(self, current, *arguments, **named):
        if current == step and self.ranks.rank == self.ranks.size - 1:
            os.kill(os.getpid(), number)
        original(self, current, *arguments, **named)

    Run.log = log


def fail_in_the_first_step():
    Run.log = lambda *_: torch.empty(1 << 60, dtype=torch.uint8)


def before(owner, name, change):
    """A prelude: `change` happens just before the first call of that function."""
    original = getattr(owner, name)

    def changed(*arguments, **settings):
        setattr(owner, name, original)
        change()
        return original(*arguments, **settings)

    setattr(owner, name, changed)


def after_step_1(change):
    before(Run, "log", change)
