"""Random programs give the plain, uninterrupted run's batches, wrapped and with restarts.

For a long run, set PREFETCH_PROGRAM_SECONDS, and raise pytest's --timeout above it.
"""

import itertools
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from prefetch import PrefetchLoader
from tests.resume import zoo
from tests.resume.zoo import LENGTH

DATA = range(LENGTH)


class Stream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(DATA, LENGTH))


class Subclass(DataLoader):
    pass


def stateful(shared, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(DATA, 4, shuffle=True, **options)


def stream(shared, **options):
    # Persistent workers keep the dataset's first epoch, which no checkpoint can know.
    return DataLoader(Stream(), 4, **options | {"persistent_workers": False})


def sampled(make, size=4):
    return lambda shared, **options: DataLoader(DATA, size, sampler=make(shared), **options)


LOADERS = {
    "shuffle": lambda shared, **options: DataLoader(DATA, 4, shuffle=True, **options),
    "subclass": lambda shared, **options: Subclass(DATA, 5, shuffle=True, **options),
    "generator": lambda shared, **o: DataLoader(DATA, 4, shuffle=True, generator=shared, **o),
    "short batch": lambda shared, **o: DataLoader(DATA, 5, shuffle=True, generator=shared, **o),
    "drop_last": lambda shared, **o: DataLoader(
        DATA, 5, True, generator=shared, drop_last=True, **o
    ),
    "replacement": sampled(lambda shared: RandomSampler(DATA, True, generator=shared)),
    "weighted": sampled(lambda shared: WeightedRandomSampler([1] * 12, 12, generator=shared)),
    "distributed": sampled(
        lambda shared: DistributedSampler(DATA, 1, 0, seed=torch.initial_seed())
    ),
    "batches": lambda shared, **options: DataLoader(DATA, batch_sampler=zoo.Batches(), **options),
    "stream": stream,
    "torchdata": stateful,
    **{kind.__name__: sampled(lambda shared, kind=kind: kind(), 2) for kind in zoo.SAMPLERS},
}
WORKERS = [{}] * 10 + [{"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


def negated(samples):
    return -default_collate(samples)


def seed_all(seed):
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)


class Run:
    """The program is a function of `seed`. Only a wrapped run saves and restarts."""

    def __init__(self, seed, is_wrapped):
        self.dice, self.is_wrapped = random.Random(seed), is_wrapped
        dice = self.dice
        self.kinds = [
            (dice.choice([*LOADERS]), dice.choice(WORKERS)) for _ in "ab"[: dice.randint(1, 2)]
        ]
        self.depth = dice.randint(0, 3)
        # Torchdata restores no global RNG, which the second loader's shuffle may then draw after.
        self.may_restart = len(self.kinds) == 1 or all(
            name != "torchdata" for name, _ in self.kinds
        )
        self.trace, self.seen, self.collate = [], [], default_collate
        self.build(seed)

    def build(self, seed):
        seed_all(seed)
        self.shared = torch.Generator().manual_seed(seed)
        self.loaders = [LOADERS[name](self.shared, **options) for name, options in self.kinds]
        if self.is_wrapped:
            self.loaders = [PrefetchLoader(one, "cpu", depth=self.depth) for one in self.loaders]
        self.set_collate(self.collate)

    def set_collate(self, collate):
        self.collate = collate
        for loader in self.loaders:
            loader.collate_fn = collate

    def does(self, name, chance):
        happens = self.dice.random() < chance
        self.trace += [name] * happens
        return happens

    def set_epoch(self, epoch):
        for loader in self.loaders:
            for owner in [loader] if self.is_wrapped else [loader.sampler, loader.dataset]:
                getattr(owner, "set_epoch", int)(epoch)

    def restart(self, chance=0.15):
        """Maybe save, and maybe go on from that in new loaders. Returns whether it restarted."""
        saves, is_new = self.does("save", 2 * chance), self.does("new", 0.8)
        if not (self.does("load", 0.5) and saves and self.may_restart) or not self.is_wrapped:
            if saves and self.is_wrapped:
                for loader in self.loaders:
                    loader.state_dict()
            return False
        states = [loader.state_dict() for loader in self.loaders]
        if is_new:
            self.build(len(self.trace) + 1000)
        for loader, state in zip(self.loaders, states, strict=True):
            loader.load_state_dict(state)
        return True

    def run(self):
        is_persistent = any(options.get("persistent_workers") for _, options in self.kinds)
        for epoch in range(3):
            self.trace.append(f"EPOCH {epoch}")
            if self.does("reseed", 0.2):
                seed_all(epoch), self.shared.manual_seed(epoch)
            if self.does("collate", 0.2) and not is_persistent:
                self.set_collate(negated)
            self.set_epoch(epoch)
            self.restart()
            self.iterate(epoch)
            self.restart()
        return self.seen

    def iterate(self, epoch):
        iterators = [iter(loader) for loader in self.loaders]
        while True:
            if self.restart():
                self.set_epoch(epoch)
                iterators = [iter(loader) for loader in self.loaders]
            if self.does("draw", 0.3):
                torch.rand(1), torch.rand(1, generator=self.shared), random.random()
            if (batches := next(zip(*iterators, strict=False), None)) is None:
                return
            self.trace.append("next")
            self.seen.append([batch.tolist() for batch in batches])
            if self.does("break", 0.1):
                return


def check(seed):
    expected = Run(seed, is_wrapped=False).run()
    run = Run(seed, is_wrapped=True)
    try:
        assert run.run() == expected
    except Exception as error:
        error.add_note(f"seed {seed}: {run.kinds}, depth {run.depth}: {' '.join(run.trace)}")
        raise


def test_random_programs():
    deadline = time.monotonic() + float(os.environ.get("PREFETCH_PROGRAM_SECONDS", 0))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The loaded state is at batch|'set_vital'")
        for seed in itertools.count():
            if seed >= 80 and time.monotonic() > deadline:
                break
            check(seed)
    print(f"{seed} programs")
