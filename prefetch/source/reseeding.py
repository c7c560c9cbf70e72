"""Imported by our fork server alone: each child gets the random state of a new interpreter.

The DataLoader seeds a worker only after that has run the script's top level and unpickled the
dataset. Python's `random` reseeds itself at a fork.
"""

import os

import numpy as np
import torch

_SERVER = os.getpid()


def _reseed() -> None:
    if os.getppid() == _SERVER:  # What a worker forks must keep the worker's seeded state.
        np.random.seed()
        torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
