"""A random state of its own for each call of `transform`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from prefetch.device import device_module


def seed_for(*coordinates: int) -> int:
    digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, which must be current, and then restore them.

    Whether a batch is issued early or late can then not reorder the model's draws.
    """
    module = None if device.type == "cpu" else device_module(device)
    cpu_state = torch.get_rng_state()
    device_state = module.get_rng_state(device) if module else None
    try:
        torch.default_generator.manual_seed(seed)
        if module:
            module.manual_seed(seed)
        yield
    finally:
        torch.set_rng_state(cpu_state)
        if module:
            module.set_rng_state(device_state, device)
