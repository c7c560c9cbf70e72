"""The loaders of `format_2_cases.pt`, which commit 0cd72e8 wrote by calling `write()`."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from prefetch import PrefetchLoader
from tests.resume import format_1_cases, zoo
from tests.resume.format_1_cases import DATA, train

FILE = Path(__file__).with_suffix(".pt")


class Resuming(zoo.Sized):
    """Its own state holds an array, and loading that makes it skip into the epoch."""

    def __init__(self):
        self.rng, self.order = np.random.default_rng(0), list(np.arange(zoo.LENGTH))
        self.was_loaded = lambda: False

    def __iter__(self):
        self.rng.shuffle(self.order)
        return iter(self.order[2 * self.was_loaded() :])

    def state_dict(self):
        return {"order": np.array(self.order), "first": self.order[0]}

    def load_state_dict(self, state):
        self.was_loaded = lambda: True


def with_workers():
    generator = torch.Generator().manual_seed(5)
    return DataLoader(DATA, 2, True, num_workers=2, generator=generator)


SOURCES = format_1_cases.SOURCES | {
    "workers": with_workers,
    "own state": lambda: DataLoader(DATA, 4, sampler=Resuming()),
    "own rng": lambda: DataLoader(DATA, 4, sampler=zoo.ShufflesWhenTold()),
}


def build(name):
    return PrefetchLoader(SOURCES[name](), "cpu", transform=lambda x: x + torch.rand(len(x)))


def write():
    """For each source, the state after batch 2 of the second epoch, and the batches after it."""
    cases = {}
    for name in SOURCES:
        torch.manual_seed(0)
        loader, states = build(name), []
        seen = train(loader, 0, lambda _, s=states, one=loader: s.append(one.state_dict()))
        cases[name] = states[len(loader) + 1], seen[len(loader) + 2 :]
    torch.save(cases, FILE)
