"""A mid-epoch resume over a dataset that lists its samples in another order."""

import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

from prefetch import PrefetchLoader
from tests.resume.test_programs import seed_all

LENGTH = 40


class Listed:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return str(self.samples[index])


class Reshuffling(Listed):
    def set_epoch(self, epoch):
        random.shuffle(self.samples)


def files(folder):
    return [(Path(folder, f"{index}.jpg"), index % 2) for index in range(LENGTH)]


def build(make, seed, workers=0):
    seed_all(seed)
    return PrefetchLoader(DataLoader(make(), 4, num_workers=workers, collate_fn=tuple), "cpu")


def saved(make, stop=3, workers=0):
    """The state after so many batches, and the rest."""
    (loader := build(make, 0, workers)).set_epoch(0)
    batches = iter(loader)
    assert len(list(islice(batches, stop))) == stop
    return loader.state_dict(), list(batches)


def shuffled(entries):
    return random.sample(entries, len(entries))


class Table(Listed):
    def __init__(self):
        pandas = pytest.importorskip("pandas")
        super().__init__(pandas.DataFrame({"id": range(LENGTH)}).sample(frac=1, ignore_index=True))

    def __getitem__(self, index):
        return str(self.samples.id[index])


REORDERED = [
    ("dataset", lambda: random_split(range(50), [LENGTH, 10])[0]),
    ("dataset", lambda: random_split(Listed(files("photos")), [30, 10])[0]),
    ("dataset", lambda: Subset(np.random.permutation(LENGTH), range(LENGTH))),
    ("dataset.samples", lambda: Reshuffling(files("photos"))),
    ("dataset.samples", lambda: Subset(Listed(torch.randperm(LENGTH)), range(LENGTH))),
    ("dataset.samples", lambda: Listed(shuffled([{"file": path} for path, _ in files("photos")]))),
    ("dataset.samples.0", Table),
    (
        "dataset.40.samples",
        lambda: ConcatDataset([Listed(files("a")), Listed(shuffled(files("b")))]),
    ),
]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("name", "make"), REORDERED)
def test_it_is_refused_unless_the_order_is_seeded(name, make, workers):
    state, rest = saved(make, workers=workers)
    (same := build(make, 0, workers)).load_state_dict(state)
    assert list(same) == rest
    (other := build(make, 1, workers)).load_state_dict(state)
    with pytest.raises(RuntimeError, match=f": {name} is in another order.*strict=False"):
        next(iter(other))
    other.load_state_dict(state, strict=False)
    with pytest.warns(UserWarning, match="another order"):
        assert len(list(other)) == len(rest)


@pytest.mark.parametrize(("stop", "left"), [(0, LENGTH // 4), (LENGTH // 4, 0)])
def test_any_order_serves_at_either_end_of_an_epoch(stop, left):
    def make():
        return Listed(np.random.permutation(LENGTH))

    (resumed := build(make, 1)).load_state_dict(saved(make, stop)[0])
    assert len(list(resumed)) == left


def test_the_files_may_lie_in_another_folder():
    state, rest = saved(lambda: Listed(files("here")))
    (resumed := build(lambda: Listed(files("there")), 1)).load_state_dict(state)
    assert str(list(resumed)) == str(rest).replace("here", "there")


def test_what_lists_no_samples_may_differ():
    class Record:
        def __repr__(self):
            raise AssertionError

    class Counting(Listed):
        def __init__(self):
            super().__init__(files("photos"))
            self.visits, self.colours = [0] * LENGTH, random.sample(range(9), 9)
            self.flipped, self.dataset = [random.random() < 0.5 for _ in range(LENGTH)], self
            self.sparse, self.records = torch.ones(LENGTH).to_sparse(), [Record()] * LENGTH
            self.shapes, self.scale = torch.ones(LENGTH, device="meta"), np.array(1.0)

        def __getitem__(self, index):
            self.visits[index] += 1
            return super().__getitem__(index)

    state, rest = saved(Counting)
    (resumed := build(Counting, 1)).load_state_dict(state)
    assert list(resumed) == rest
