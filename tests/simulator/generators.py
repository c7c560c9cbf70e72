"""One random generator for each device."""

import torch

from .state import DEVICE_COUNT
from .streams import index_of

default_generators = tuple(torch.Generator() for _ in range(DEVICE_COUNT))


def get_rng_state(device=None):
    return default_generators[index_of(device)].get_state()


def set_rng_state(new_state, device=None):
    default_generators[index_of(device)].set_state(new_state)


def manual_seed(seed):
    default_generators[index_of()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def initial_seed():
    return default_generators[index_of()].initial_seed()
