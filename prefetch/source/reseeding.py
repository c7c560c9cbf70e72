"""Imported by our fork server alone: each child gets the random state of a new interpreter.

The DataLoader seeds a worker only after that has run the script's top level and unpickled the
dataset. Python's `random` reseeds itself at a fork.
"""

import os
import sys

import numpy as np
import torch

from prefetch.forking import in_forked_child

_SERVER = os.getpid()


def _reseed() -> None:
    if os.getppid() == _SERVER:  # What a worker forks must keep the worker's seeded state.
        np.random.seed()
        torch.default_generator.seed()


# Newer Pythons run the script's top level once, in the server. The plain loader's workers then
# inherit what that has seeded.
if sys.modules["__main__"].__name__ != "__mp_main__":
    in_forked_child(_reseed)
