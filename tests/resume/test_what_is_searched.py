"""Looking for a sampler's state must neither copy the data nor trip over what a source holds."""

import tracemalloc
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from prefetch import PrefetchLoader
from prefetch.resume import plain

SHAPE = (4, 4 << 20)


class Shuffler:
    def __init__(self, held):
        self.held, self.rng = held, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(4).tolist())


class Echo:
    def __getitem__(self, index):
        return index


class Stream:
    def __init__(self, held):
        self.held = held

    def __iter__(self):
        return iter(range(3))


@pytest.mark.parametrize("kind", ["tensor", "tuple", "memmap"])
def test_samples_that_a_sampler_refers_to_are_not_copied(kind, tmp_path):
    dataset = TensorDataset(torch.zeros(SHAPE, dtype=torch.uint8), torch.arange(4))
    held = {
        "tensor": dataset.tensors[0],
        "tuple": dataset.tensors,
        "memmap": np.memmap(tmp_path / "data", np.uint8, "w+", shape=SHAPE),
    }[kind]

    def build():
        return PrefetchLoader(DataLoader(dataset, sampler=Shuffler(held)), "cpu")

    tracemalloc.start()
    try:
        loader = build()
        list(loader)
        state = loader.state_dict()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
    resumed = build()
    resumed.load_state_dict(state)
    assert [label.item() for _, label in resumed] == [label.item() for _, label in loader]


def test_a_sampler_may_hold_a_sparse_tensor():
    sampler = Shuffler(torch.eye(4).to_sparse())
    loader = PrefetchLoader(DataLoader(range(4), sampler=sampler), "cpu")
    assert sorted(batch.item() for batch in loader) == [0, 1, 2, 3]


def test_a_source_may_hold_a_dead_proxy():
    assert list(PrefetchLoader(Stream(weakref.proxy(Stream(None))), "cpu")) == [0, 1, 2]


def test_a_source_may_fill_its_queue_during_the_search():
    queue = deque(maxlen=4)

    class Appends:  # when it is looked at, as a producer's thread might
        @property
        def __class__(self):
            queue.append(self)
            return int

    queue.extend([Appends(), Appends()])
    assert list(PrefetchLoader(Stream(queue), "cpu")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("held", "change"),
    [
        (lambda: list(np.arange(50)), list.reverse),
        (lambda: [(number, np.float32(number)) for number in np.arange(50)], list.reverse),
        (lambda: {np.int64(0): list(np.arange(50))}, lambda held: held[0].reverse()),
        (lambda: deque([np.arange(3), torch.arange(3)]), lambda held: held[1].add_(1)),
    ],
)
def test_a_samplers_containers_are_serialized_only_to_be_saved(held, change, monkeypatch):
    class Changing(Shuffler):
        def __iter__(self):
            change(self.held)
            return iter([repr(self.held)] * 2)

    def build():
        source = DataLoader(Echo(), None, sampler=Changing(held()))
        return PrefetchLoader(source, "cpu")

    dumps, kinds = plain.dumps, set()
    monkeypatch.setattr(plain, "dumps", lambda value: kinds.add(type(value)) or dumps(value))
    list(loader := build())
    next(batches := iter(loader))
    assert kinds == {np.random.Generator}
    (resumed := build()).load_state_dict(loader.state_dict())
    assert [*resumed, *resumed] == [*batches, *loader]
