"""Tells from two states of an RNG whether it has been seeded in between."""

import random
from typing import Any

import torch

from prefetch.resume import plain

_MOST_BYTES = 1 << 26  # of draws that are searched, in about 0.1 s
_CHUNK_BYTES = 1 << 16


def is_reseeded(before: bytes, after: bytes) -> bool:
    """Whether draws alone do not lead from one to the other. They are as `plain.dumps` gives them.

    It misses a seeding that is followed by more draws than `before` is from that same seed.
    """
    if before == after:
        return False
    # NumPy may hold half a word from before its last draws.
    rng, sought, drawn = plain.loads(before), _draw(plain.loads(after), 24)[8:], b""
    for _ in range(_MOST_BYTES // _CHUNK_BYTES):
        if sought in (drawn := drawn[-len(sought) :] + _draw(rng, _CHUNK_BYTES)):
            return False
    return True


def _draw(rng: Any, size: int) -> bytes:
    """Its next words of 32 bits."""
    if isinstance(rng, torch.Generator):
        words = torch.empty(size // 4, dtype=torch.int32, device="cpu")
        return words.random_(generator=rng).numpy().tobytes()
    return rng.randbytes(size) if isinstance(rng, random.Random) else bytes(rng.bytes(size))
