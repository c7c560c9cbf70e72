"""The loaders of `format_1_cases.pt`, which commit e3398d8 wrote by calling `write()`."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from prefetch import PrefetchLoader

FILE = Path(__file__).with_suffix(".pt")
DATA = range(12)


def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(DATA, 4, shuffle=True)


SOURCES = {
    "generator": lambda: DataLoader(DATA, 4, True, generator=torch.Generator().manual_seed(5)),
    "persistent": lambda: DataLoader(DATA, 4, True, num_workers=1, persistent_workers=True),
    "distributed": lambda: DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 1, 0)),
    "list": lambda: list(torch.arange(12).view(3, 4)),
    "torchdata": stateful,
}


def train(loader, first_epoch, after_batch=lambda seen: None):
    seen = []
    for epoch in range(first_epoch, 3):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append(batch.tolist())
            after_batch(seen)
    return seen


def write():
    """For each source, the state after batch 2 of the second epoch, and the batches after it."""
    cases = {}
    for name, make in SOURCES.items():
        torch.manual_seed(0)
        loader, states = PrefetchLoader(make(), "cpu"), []
        seen = train(loader, 0, lambda _, s=states, one=loader: s.append(one.state_dict()))
        cases[name] = states[4], seen[5:]
    torch.save(cases, FILE)
