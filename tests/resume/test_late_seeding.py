"""A dataset that seeds as it loads resumes with the same draws or raises, however it is written."""

import itertools
import multiprocessing
import os
import random
import threading
from collections import deque
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from prefetch import PrefetchLoader
from prefetch.resume import plain
from prefetch.resume.format import decode, encode
from prefetch.resume.reseeding import is_reseeded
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


def in_a_cache():
    first_time = cache(lambda key: [True])
    return lambda key: bool(first_time(key) and first_time(key).pop())


PLACES = [InAnAttribute, InASlot, InItsClass, in_a_closure, InANamespace, ForEachThread]
HIDING_PLACES = [InANestedDict, InAList, InASet, InAGlobalDict, in_a_cache]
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


@pytest.mark.parametrize("rng", ["global", "own"])
@pytest.mark.parametrize("occasion", ["once", "epoch"])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_seeding_that_no_flag_shows_is_refused(place, occasion, rng):
    seen = outcomes(lambda: DataLoader(Seeding(place, occasion, rng), 2))
    assert "refused" in seen and "other" not in seen


def test_without_strict_such_a_dataset_seeds_as_in_a_new_run():
    def make():
        return DataLoader(Seeding(InASet, "epoch", "own"), 2)

    seen, expected = resumed_and_plain(make, None, strict=False)
    assert seen == expected


def test_a_state_of_an_earlier_release_is_not_refused_for_it():
    def build():
        return PrefetchLoader(DataLoader(Seeding(InASet, "once", "global"), 2), "cpu")

    list(loader := build())
    old = replace(decode(loader.state_dict(), 0), is_old=True)
    (resumed := build()).load_state_dict(encode(old, 0))
    assert len(list(resumed)) == 6


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize("rng", ["global", "own"])
def test_a_set_of_process_ids_shows_a_seeding(rng, workers):
    def make():
        return DataLoader(Seeding(InASet, "process", rng), 2, **workers)

    assert outcome(make, 3) == outcome(make, 5) == "same"


@pytest.mark.parametrize("place", [*PLACES, InAList])
def test_in_a_worker(place):
    def make():
        return DataLoader(Seeding(place, "process", "own"), 2, **WORKERS["persistent"])

    assert outcome(make, 3) == ("same" if place in PLACES else "refused")


def test_an_rng_that_is_made_for_each_shard():
    make = partial(outcome, lambda: DataLoader(Seeding(InAnAttribute, "shard", "made"), 2))
    assert [make(batches) for batches in (1, 2, 3)] == ["same", "same", "refused"]


class Reset(Seeding):
    def begin_epoch(self, epoch):
        super().begin_epoch(epoch)
        self.is_new = type(self.is_new)()
        self.rng = None if self.kind == "made" else self.rng


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("occasion", ["once", "epoch", "shard"])
@pytest.mark.parametrize("kind", [Seeding, Reset])
def test_parts_resume_exactly_or_not_at_all(kind, occasion, shuffle):
    def make(rng, size):
        parts = ConcatDataset([kind(InAnAttribute, occasion, rng) for _ in range(3)])
        return DataLoader(parts, size, shuffle=shuffle)

    cases = [("global", 5), ("own", 2), ("made", 5)]
    seen = set().union(*(outcomes(partial(make, *case)) for case in cases))
    assert seen == {"same"} if (kind, occasion) == (Seeding, "once") else "other" not in seen


def test_an_installed_dataset(monkeypatch):
    def sample(self, index):
        self.is_seeded = getattr(self, "is_seeded", False) or not np.random.seed(0)
        return torch.tensor([np.random.rand()])

    monkeypatch.setattr(Seeding, "__getitem__", sample)
    monkeypatch.setattr("prefetch.resume.rng_search.is_programs", lambda code: False)
    assert outcomes(lambda: DataLoader(Seeding(InAnAttribute, "once", "global"), 2)) == {"same"}


class Loading(Seeding):
    """Has `load` make its samples, and forgets what that has noted as each epoch begins."""

    def __init__(self, load):
        super().__init__(InAnAttribute, "once", "own")
        self.load, self.rngs = load, {}
        self.begin_epoch(0)

    def begin_epoch(self, epoch):
        self.count, self.total, self.buffer, self.used = 0, 0, deque(maxlen=4), set()

    def __getitem__(self, index):
        return torch.tensor([index, self.load(self, index), np.random.rand()])


def summing(dataset, index):
    dataset.total += index
    return dataset.total


def mixing(dataset, index):
    dataset.buffer.append(index)
    return random.choice(dataset.buffer)


def first_of_its_class(dataset, index):
    return float(index % 5 in dataset.used or bool(dataset.used.add(index % 5)))


def seeding_and_mixing(dataset, index):
    random.seed(np.random.randint(99))  # as for an image and its mask
    return mixing(dataset, index)


def seeding_by_a_count(dataset, index):
    dataset.count += 1
    return np.random.seed(dataset.count) or 0


@pytest.mark.parametrize(
    "load", [summing, mixing, first_of_its_class, seeding_by_a_count, seeding_and_mixing]
)
def test_what_a_dataset_keeps_within_an_epoch_is_not_disturbed(load):
    assert outcome(lambda: DataLoader(Loading(load), 3, shuffle=True), None) == "same"


def for_each_process(dataset, index, key=None):
    return dataset.rngs.setdefault(key or os.getpid(), random.Random(0)).random()


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
@pytest.mark.parametrize(
    "load",
    [
        for_each_process,
        lambda dataset, index: np.random.seed(index) or 0,
        lambda dataset, index: random.seed(np.random.randint(99)) or random.random(),
        lambda dataset, index: random.seed() or 0,  # from the system
    ],
)
def test_other_ways_of_seeding(load, workers):
    assert outcome(lambda: DataLoader(Loading(load), 2, **workers), 3) == "same"


def seeding_for_one_sample(_, index):
    if index == 4:
        random.seed(7)
    return random.random()


def test_a_dataset_that_seeds_for_some_samples():
    assert outcomes(lambda: DataLoader(Loading(seeding_for_one_sample), 2)) == {"same"}


def test_that_too_if_the_sampler_refills_one_list():
    class Batches:
        def __iter__(self):
            batch = []
            for index in range(0, 12, 2):
                batch[:] = index, index + 1
                yield batch

    def make():
        return DataLoader(Loading(seeding_for_one_sample), batch_sampler=Batches())

    assert outcome(make, 2) == "same"


def test_a_dataset_that_seeds_from_the_system_beside_a_variable():
    def load(dataset, index):
        dataset.is_open, dataset.last = True, index
        return random.seed() or 0

    assert outcomes(lambda: DataLoader(Loading(load), 2)) == {"same"}


def test_a_count_of_samples_does_not_hide_a_seeding():
    class Counting(Seeding):
        count = 0

        def __getitem__(self, index):
            self.count += 1
            return super().__getitem__(index)

    seen = outcomes(lambda: DataLoader(Counting(InASet, "once", "global"), 2))
    assert "refused" in seen and "other" not in seen


def test_a_state_from_before_the_first_batch_has_no_seeding_to_repeat():
    def build():
        return PrefetchLoader(DataLoader(Seeding(InASet, "once", "global"), 2), "cpu")

    state, expected = (loader := build()).state_dict(), list(read(loader))
    (resumed := build()).load_state_dict(state)
    assert list(read(resumed)) == expected


def test_a_batch_sampler_may_yield_generators():
    class Batches:
        def __iter__(self):
            return ((index + n for n in range(2)) for index in range(0, 12, 2))

    def make():
        return DataLoader(Seeding(InAnAttribute, "once", "own"), batch_sampler=Batches())

    assert outcome(make, None) == outcome(make, 3) == "same"


def test_an_rng_that_is_kept_by_the_id_of_a_process_without_workers(monkeypatch):
    def make():
        monkeypatch.setattr(os, "getpid", partial(int, next(ids)))
        return DataLoader(Loading(partial(for_each_process, key=os.getpid())), 2)

    ids = itertools.count(1 << 30)
    assert outcomes(make) == {"same"}


class Shared:
    rng = None

    def __call__(self, dataset, index):
        self.rng = self.rng or random.Random(0)
        return self.rng.random()


@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_an_rng_that_is_made_behind_many_parts(workers):
    def make():
        load = Shared()
        return DataLoader(ConcatDataset([Loading(load) for _ in range(40)]), 60, **workers)

    assert outcome(make, 3) == "same"


RNGS = {
    "python": (random.Random, lambda rng, n: [rng.gauss(0, 1) for _ in range(n)]),
    "torch": (torch.Generator().manual_seed, lambda rng, n: torch.randn(n, generator=rng)),
    "numpy": (np.random.RandomState, np.random.RandomState.standard_normal),
    "pcg": (np.random.default_rng, lambda rng, n: (rng.random(1, "f"), rng.random(n))),
}


@pytest.mark.parametrize("count", [0, 1, 16_382, 100_001])
@pytest.mark.parametrize(("make", "draw"), RNGS.values(), ids=RNGS)
def test_a_seeding_is_told_from_draws(make, draw, count):
    before = plain.dumps(rng := make(0))
    draw(rng, count)
    assert not is_reseeded(before, plain.dumps(rng))
    assert count or is_reseeded(before, plain.dumps(make(1)))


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
