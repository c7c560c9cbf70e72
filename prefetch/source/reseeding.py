"""Imported by our fork server alone: each child gets the random state of a new interpreter.

The DataLoader seeds a worker only after that has run the script's top level and unpickled the
dataset. Python's `random` reseeds itself at a fork.
"""

import os

import numpy as np
import torch


def _reseed() -> None:
    np.random.seed()
    torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
