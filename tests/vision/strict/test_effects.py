"""The user's objects are left alone, and what the user does to them is followed."""

import gc
import random
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info
from torchvision import transforms as v1

from prefetch import normalize_on_device
from tests.vision.datasets import (
    Pictures,
    assert_equal,
    assert_offloaded,
    loader_of,
    picture,
    seeded_epoch,
    usual,
)


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("is_refused", [False, True])
def test_the_trial_leaves_the_global_generators(is_refused):
    transform = v1.Compose([usual(v1.RandomCrop(8)), *[v1.Resize(4)] * is_refused])
    dataset = Pictures(transform, lambda self, index: (self.transform(picture(index)), draws()))
    seeded_epoch([])
    expected = draws()
    seeded_epoch([])
    if is_refused:
        with pytest.raises(ValueError, match="Resize"):
            normalize_on_device(loader_of(dataset), "cpu")
    else:
        normalize_on_device(loader_of(dataset, shuffle=True), "cpu")
    assert draws() == expected


class Turn:
    def __init__(self):
        self.generator = random.Random(0)

    def __call__(self, image):
        return image.rotate(self.generator.uniform(0, 90))


class Stateful(Pictures):
    def __init__(self):
        super().__init__(usual(Turn()))
        self.file, self.cache, self.closed = None, {}, []
        self.generators = np.random.default_rng(0)
        self.generator = torch.Generator().manual_seed(0)

    def __getitem__(self, index):
        self.file = self.file or "opened"
        image = self.cache.setdefault(index, picture(index))
        noise = self.generators.random(), torch.rand((), generator=self.generator)
        return self.transform(image), noise

    def __del__(self):
        self.transform.transforms.clear()


def test_the_trial_leaves_the_dataset():
    dataset = Stateful()
    wrapped = normalize_on_device(loader_of(ConcatDataset([Subset(dataset, range(8))])), "cpu")
    gc.collect()
    assert (dataset.file, dataset.cache) == (None, {})
    plain = loader_of(Stateful())
    for _ in range(2):
        assert_equal(seeded_epoch(wrapped), seeded_epoch(plain))


def test_the_trial_leaves_a_queue_of_work():
    class Queued(IterableDataset):
        def __init__(self):
            self.transform, self.waiting = usual(), deque(range(6))

        def __iter__(self):
            while self.waiting:
                yield self.transform(picture(self.waiting.popleft()))

    wrapped = normalize_on_device(loader_of(Queued()), "cpu")
    assert_equal(seeded_epoch(wrapped), seeded_epoch(loader_of(Queued())))


def test_a_registry_of_datasets_keeps_the_users_class():
    registry = {}

    class Registered(Pictures):
        def __init_subclass__(cls):
            registry[cls.__name__] = cls

    class Pets(Registered):
        pass

    assert_offloaded(loader_of(Pets()))
    assert registry == {"Pets": Pets}


def test_the_dataset_still_normalizes_during_an_epoch():
    dataset = Pictures()
    before, expected = dict(vars(dataset)), dataset[0]
    for _ in normalize_on_device(loader_of(dataset), "cpu"):
        assert vars(dataset) == before
        assert_equal(dataset[0], expected)


class Growing(Pictures):
    def set_epoch(self, epoch):
        self.transform = usual(v1.Resize((4 + epoch, 4)))


@pytest.mark.parametrize("workers", [0, 1])
def test_progressive_resizing_is_followed(workers):
    dataset = Growing()
    wrapped = assert_offloaded(loader_of(dataset, num_workers=workers))
    wrapped.set_epoch(2)
    assert next(iter(wrapped))[0].shape == (4, 3, 6, 4)
    dataset.transform.transforms[0].size = (9, 9)
    assert_equal(seeded_epoch(wrapped), seeded_epoch(wrapped.loader))


def test_without_workers_a_change_is_followed_within_the_epoch():
    dataset = Growing()
    batches = iter(normalize_on_device(loader_of(dataset), "cpu", depth=0))
    next(batches)
    dataset.set_epoch(1)
    assert next(batches)[0].shape == (4, 3, 5, 4)


@pytest.mark.parametrize(
    "change",
    [
        lambda loader, steps: setattr(steps[-1], "std", (1, 1, 1)),
        lambda loader, steps: steps.pop(),
        lambda loader, steps: steps.append(v1.RandomErasing()),
        lambda loader, steps: setattr(loader, "collate_fn", list),
    ],
)
def test_other_changes_are_followed(change):
    wrapped = assert_offloaded(loader_of(Pictures()))
    change(wrapped, wrapped.dataset.transform.transforms)
    assert_equal(seeded_epoch(wrapped), seeded_epoch(wrapped.loader))


def test_a_change_that_keeps_normalization_in_the_workers_raises():
    wrapped = assert_offloaded(loader_of(Pictures()))
    wrapped.dataset.transform.transforms.append(v1.Resize(4))
    with pytest.raises(ValueError, match="Resize uses the normalized image"):
        next(iter(wrapped))


def test_a_stream_is_not_used_up():
    class Once(IterableDataset):
        def __init__(self):
            self.transform, self.source = usual(), (picture(index) for index in range(3))

        def __iter__(self):
            return map(self.transform, self.source)

    wrapped = normalize_on_device(loader_of(Once()), "cpu")
    assert_equal(seeded_epoch(wrapped), seeded_epoch(loader_of(Once())))


def test_worker_init_fn_finds_the_dataset():
    def shift(worker):
        dataset = get_worker_info().dataset
        if isinstance(dataset, Subset):
            dataset.indices = dataset.indices[::-1]
            dataset.dataset.read = lambda index: picture(index + 100)

    assert_offloaded(loader_of(Subset(Pictures(), range(8)), num_workers=1, worker_init_fn=shift))
