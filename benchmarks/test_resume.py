"""What a checkpoint in the second epoch of 10 million samples costs."""

import numpy as np
import pytest
from torch.utils.data import DataLoader, Sampler

from prefetch import PrefetchLoader

DATA = range(10_000_000)


class OwnRng(Sampler):
    def __init__(self):
        self.rng, self.labels = np.random.default_rng(0), np.zeros(len(DATA), np.int16)

    def __iter__(self):
        return iter(self.rng.permutation(len(DATA)))


class InPlace(Sampler):
    def __init__(self):
        self.rng, self.order = np.random.default_rng(0), np.arange(len(DATA))

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order)


@pytest.mark.parametrize("sampler", [None, OwnRng, InPlace])
def test_saving(sampler, race):
    source = DataLoader(DATA, 256, shuffle=sampler is None, sampler=sampler and sampler())
    loader = PrefetchLoader(source, "cpu")
    for _ in range(2):
        next(iter(loader))
    name = sampler.__name__ if sampler else "shuffle=True"
    race.report(f"Saving, {name}: ms", 1e3 * race(loader.state_dict)["ours"], at_most=5)
    race.report(f"Saving, {name}: KB", len(loader.state_dict()["rank_0"]) / 1e3, at_most=100)
