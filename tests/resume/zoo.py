"""Samplers as people write them, over 12 samples."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils.data import Sampler

LENGTH = 12


class Sized(Sampler):
    def __len__(self):
        return LENGTH


class OwnNumpy(Sized):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(LENGTH))


class OwnTorch(Sized):
    def __init__(self):
        self._dice = torch.Generator().manual_seed(torch.initial_seed())

    def __iter__(self):
        yield from torch.randperm(LENGTH, generator=self._dice).tolist()


class InPlace(Sized):
    """Shuffled at construction too, by whatever the global RNG was."""

    def __init__(self):
        self.order = random.sample(range(LENGTH), LENGTH)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class ShufflesWhenTold(Sized):
    def __init__(self):
        self.order, self.shuffle = np.arange(LENGTH), np.random.RandomState(1).shuffle

    def set_epoch(self, epoch):
        if epoch != getattr(self, "epoch", None):
            self.shuffle(self.order)
        self.epoch = epoch

    def __iter__(self):
        return iter(self.order.tolist())


class CountsEpochs(Sized):
    """Counts after its last index, and makes its generator when it first runs."""

    def __init__(self):
        self.seed, self.passes = random.randrange(1000), 0

    def __iter__(self):
        self.generator = torch.Generator().manual_seed(self.seed + self.passes)
        yield from torch.randperm(LENGTH, generator=self.generator).tolist()
        self.passes += 1


class Balanced(Sized):
    """Draws as it goes, from helpers that keep their place between epochs."""

    def __init__(self):
        self.classes = {
            label: SimpleNamespace(left=[], rng=random.Random(label)) for label in range(2)
        }

    def __iter__(self):
        for label in itertools.islice(itertools.cycle(self.classes), LENGTH):
            part = self.classes[label]
            part.left = part.left or part.rng.sample(range(label, 10, 2), 5)
            yield part.left.pop()


class Opaque(Sized):
    """Only its own methods can reach its state."""

    def __init__(self):
        rng = random.Random(3)
        self.permutation = lambda: rng.sample(range(LENGTH), LENGTH)
        self.state_dict = lambda: {"rng": rng.getstate()}
        self.load_state_dict = lambda state: rng.setstate(state["rng"])

    def __iter__(self):
        return iter(self.permutation())


class Batches:
    """A batch sampler that draws in `iter()`, and not at its first `next()`."""

    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __len__(self):
        return LENGTH // 4

    def __iter__(self):
        return iter(self.rng.permutation(LENGTH).reshape(-1, 4).tolist())


class Hidden(Sized):
    def __init__(self):
        self.seeds = itertools.count()

    def __iter__(self):
        return iter(random.Random(next(self.seeds)).sample(range(LENGTH), LENGTH))


SAMPLERS = [OwnNumpy, OwnTorch, InPlace, ShufflesWhenTold, CountsEpochs, Balanced, Opaque]
