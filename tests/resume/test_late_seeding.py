"""A dataset that seeds as it loads resumes with the same draws or raises, however it is written."""

import multiprocessing
import os
import random
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from prefetch import PrefetchLoader
from tests.resume.test_dataset_rngs import WORKERS, resumed_and_plain
from tests.resume.test_workers import read

NOTES = {}


# Each of these tells whether `key` is another than at its last call, and keeps it in its own way.


class InAnAttribute:
    key = None

    def __call__(self, key):
        is_new, self.key = self.key != key, key
        return is_new


class InASlot:
    __slots__ = ("key",)

    def __call__(self, key):
        is_new, self.key = getattr(self, "key", None) != key, key
        return is_new


class InItsClass:
    def __init__(self):
        InItsClass.key = None

    def __call__(self, key):
        is_new, InItsClass.key = self.key != key, key
        return is_new


def in_a_closure():
    last = None

    def is_new(key):
        nonlocal last
        old, last = last, key
        return old != key

    return is_new


class InANestedDict:
    def __init__(self):
        self.state = {"worker": {}}

    def __call__(self, key):
        old, self.state["worker"]["key"] = self.state["worker"].get("key"), key
        return old != key


class InAList:
    def __init__(self):
        self.keys = [None, None]

    def __call__(self, key):
        old, self.keys[1] = self.keys[1], key
        return old != key


class InASet:
    def __init__(self):
        self.keys = set()

    def __call__(self, key):
        is_new = key not in self.keys
        self.keys.add(key)
        return is_new


class InAGlobalDict:
    def __init__(self):
        NOTES.clear()

    def __call__(self, key):
        old, NOTES["key"] = NOTES.get("key"), key
        return old != key


class InANamespace:
    kind = SimpleNamespace

    def __init__(self):
        self.notes = self.kind()

    def __call__(self, key):
        old, self.notes.key = getattr(self.notes, "key", None), key
        return old != key


class ForEachThread(InANamespace):
    kind = threading.local


PLACES = [
    *(InAnAttribute, InASlot, InItsClass, in_a_closure, InANestedDict, InAList, InASet),
    *(InAGlobalDict, InANamespace, ForEachThread),
]
OCCASIONS = {
    "once": lambda dataset, index: True,
    "process": lambda dataset, index: os.getpid(),
    "epoch": lambda dataset, index: dataset.epoch.value,
    "shard": lambda dataset, index: index // 3,
}


class Seeding(Dataset):
    """Seeds an RNG on some occasion: a global one, its own, or one that it makes."""

    def __init__(self, place, occasion, rng):
        self.is_new, self.occasion, self.kind = place(), OCCASIONS[occasion], rng
        self.rng = random.Random(9) if rng == "own" else None
        self.epoch = multiprocessing.RawValue("i")

    def begin_epoch(self, epoch):
        self.epoch.value = epoch

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if self.is_new(self.occasion(self, index)):
            self.seed(100 * self.epoch.value + index)
        return torch.tensor([index, (self.rng or np.random).random(), random.random()])

    def seed(self, seed):
        if self.kind == "made":
            self.rng = random.Random(seed)
        else:
            (self.rng or np.random).seed(seed)


def outcome(make, batches):
    try:
        seen, expected = resumed_and_plain(make, batches)
    except RuntimeError as error:
        assert "strict=False" in str(error)
        return "refused"
    return "same" if seen == expected else "other"


def outcomes(make):
    return {outcome(make, batches) for batches in (1, 2, 3, None)}


@pytest.mark.parametrize("rng", ["global", "own"])
@pytest.mark.parametrize("occasion", OCCASIONS)
@pytest.mark.parametrize("place", PLACES)
def test_wherever_it_notes_that_it_has_seeded(place, occasion, rng):
    assert outcomes(lambda: DataLoader(Seeding(place, occasion, rng), 2)) == {"same"}


@pytest.mark.parametrize("place", PLACES)
def test_in_a_worker(place):
    def make():
        return DataLoader(Seeding(place, "process", "own"), 2, **WORKERS["persistent"])

    assert outcome(make, 3) == "same"


@pytest.mark.parametrize("place", [InAnAttribute, InANestedDict])
def test_an_rng_that_is_made_for_each_shard(place):
    make = partial(outcome, lambda: DataLoader(Seeding(place, "shard", "made"), 2))
    assert [make(batches) for batches in (1, 2, 3)] == ["same", "same", "refused"]


class Reset(Seeding):
    def begin_epoch(self, epoch):
        super().begin_epoch(epoch)
        self.is_new = type(self.is_new)()
        self.rng = None if self.kind == "made" else self.rng


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("occasion", ["once", "epoch", "shard"])
@pytest.mark.parametrize("place", [InAnAttribute, InASet])
@pytest.mark.parametrize("kind", [Seeding, Reset])
def test_parts_resume_exactly_or_not_at_all(kind, place, occasion, shuffle):
    def make(rng, size):
        parts = ConcatDataset([kind(place, occasion, rng) for _ in range(3)])
        return DataLoader(parts, size, shuffle=shuffle)

    cases = [("global", 5), ("own", 2), ("made", 5)]
    seen = set().union(*(outcomes(partial(make, *case)) for case in cases))
    assert seen == {"same"} if (kind, occasion) == (Seeding, "once") else "other" not in seen


class Step:
    """Seeds its RNG with its first call."""

    def __init__(self):
        self.rng, self.is_seeded = random.Random(9), False

    def __call__(self, index):
        self.is_seeded = self.is_seeded or not self.rng.seed(0)
        return self.rng.random()


def test_an_installed_dataset_and_a_librarys_transform(monkeypatch):
    def make():
        (dataset := Seeding(InAnAttribute, "once", "global")).step = Step()
        return DataLoader(dataset, 2)

    def sample(self, index):
        self.is_seeded = getattr(self, "is_seeded", False) or not np.random.seed(0)
        return torch.tensor([np.random.rand(), self.step(index)])

    monkeypatch.setattr(Seeding, "__getitem__", sample)
    monkeypatch.setattr("prefetch.resume.rng_search.is_programs", lambda code: False)
    assert outcomes(make) == {"same"}


class Busy(Seeding):
    """Keeps a cache, a log, a count and its last draws, none of which has to do with seeding."""

    def __init__(self, rng):
        super().__init__(InAnAttribute, "once", rng)
        self.cache, self.log, self.count, self.last = {}, [], 0, {}

    def __getitem__(self, index):
        self.cache[index], self.last = np.ones(1), {"index": index, "draw": random.random()}
        self.log.append(index)
        self.count += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("rng", ["global", "own", "made"])
def test_other_variables_are_no_reason_to_refuse(rng):
    assert outcomes(lambda: DataLoader(Busy(rng), 2, shuffle=True)) == {"same"}


class Logging(Dataset):
    def __init__(self):
        self.log, self.count = [], 0

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.log.append(index)
        self.count += 1
        return index


def test_a_dataset_that_only_logs_and_counts_loads_each_sample_once():
    loader, resumed = (PrefetchLoader(DataLoader(Logging()), "cpu") for _ in range(2))
    list(read(loader, 3))
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed)) == 4 and resumed.dataset.log == [3, 4, 5, 6]
