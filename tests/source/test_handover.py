"""A wrapper's persistent workers draw what the DataLoader's own would go on to draw."""

import gc
import itertools
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchvision.transforms import v2

from prefetch import PrefetchLoader, optimize
from prefetch.source import handover
from tests.engine.support import assert_as_plain
from tests.source.test_copying import stateful
from tests.support import eventually
from tests.vision.test_loaders import web_loader

RNG = np.random.default_rng(0)


class Step:
    def __init__(self):
        self.draw = random.Random(0).random

    def __call__(self, values):
        return [*values, self.draw()]


class Drawing(Dataset):
    """Draws from each kind of RNG that a worker has."""

    def __init__(self):
        self.transform, self.lazy = v2.Compose([Step()]), None

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.RandomState(torch.initial_seed() % 2**32)
        shared = torch.rand(1).item(), random.gauss(0, 1), np.random.randn()
        own = RNG.random(), self.lazy.randn(), get_worker_info().seed % 1000
        return torch.tensor(self.transform([index, *shared, *own]))


class Stream(IterableDataset):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        for _ in range(3):
            yield torch.tensor([self.epoch, random.random()])


def persistent(dataset=None, kind=DataLoader, **options):
    dataset = Drawing() if dataset is None else dataset
    options = {"num_workers": 2, "shuffle": isinstance(dataset, Drawing)} | options
    return kind(dataset, persistent_workers=True, **options)


def read(loader, limit=None):
    return [batch.tolist() for batch in itertools.islice(loader, limit)]


class Subclass(DataLoader):
    pass


SOURCES = {
    "indexed": persistent,
    "stream": lambda: persistent(Stream(), num_workers=1),
    "subclass": lambda: persistent(kind=Subclass),
    "torchdata": lambda: persistent(kind=stateful()),
    "webdataset": lambda: persistent(Stream(), web_loader, num_workers=1).map(torch.neg),
}


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_look_at_the_loader_and_then_a_new_wrapper_for_each_epoch(make, wrap):
    def program(wrap):
        seen = read(source := make(), 1)
        return seen + [read(wrap(source), limit) for limit in (None, 2, None)], random.random()

    assert_as_plain(program, wrap=wrap)


def test_spawned_workers():
    def program(wrap):
        options = {"collate_fn": torch.rand, "multiprocessing_context": "spawn"}
        source = persistent([1, 2, 3], num_workers=1, **options)
        return read(source, 1) + read(wrap(source))

    assert_as_plain(program)


def test_the_loaders_own_workers_go_on_undisturbed():
    def program(wrap):
        batches = iter(source := persistent())
        seen = read(batches, 1)
        if (loader := wrap(source)) is not source:
            loader.state_dict()  # which asks those workers
        return seen + read(batches)

    assert_as_plain(program)


@pytest.mark.parametrize("batches", [0, 1])
def test_a_resume_goes_on_from_the_states_that_were_taken_over(batches):
    read(source := persistent(), 1)
    loader = PrefetchLoader(source, "cpu")
    epoch = itertools.chain(loader)  # which calls `iter()` at its first `next()`
    read(epoch, batches)
    state, rest = loader.state_dict(), read(epoch)
    (resumed := PrefetchLoader(persistent(), "cpu")).load_state_dict(state)
    assert read(resumed) == rest


@pytest.mark.parametrize("first", [lambda source: source, PrefetchLoader], ids=["own", "dropped"])
def test_two_wrappers_do_not_take_over_the_same_numbers(first):
    read(first(source := persistent(num_workers=1)), 1)
    one, other = PrefetchLoader(source, "cpu"), PrefetchLoader(source, "cpu")
    assert len({batch[0][1] for batch in read(one) + read(other)}) == 18


@pytest.mark.parametrize("has_run", [False, True])
def test_a_reset_starts_workers_with_a_new_seed(has_run):
    def program(wrap):
        seen = read(wrap(source := persistent()))
        loader = wrap(source)
        seen += read(loader) if has_run else []
        loader._iterator = None  # as Lightning does
        del loader
        return seen + read(wrap(source))

    assert_as_plain(program)


def test_a_closed_wrapper_leaves_nothing():
    def run():
        torch.manual_seed(0)
        with PrefetchLoader(source, "cpu") as loader:
            return read(loader)

    source = persistent()
    assert run() == run()


def test_the_states_go_with_the_dataloader():
    before = len(handover._left)
    read(PrefetchLoader(source := persistent(), "cpu"))
    assert len(handover._left) == before + 1
    del source
    gc.collect()
    assert len(handover._left) <= before


def test_taking_over_reads_nothing_from_a_stream():
    class Counter(IterableDataset):
        count = multiprocessing.Value("i")

        def __iter__(self):
            for _ in range(3):
                self.count.value += 1
                yield torch.tensor(self.count.value)

    source = persistent(Counter(), num_workers=1)
    seen = [number for _ in range(2) for (number,) in read(PrefetchLoader(source, "cpu"))]
    assert seen == [1, 2, 3, 4, 5, 6]


def test_a_forked_child_takes_no_states_of_its_parents():
    def first_draw(queue):
        torch.manual_seed(os.getpid())
        queue.put(read(PrefetchLoader(source, "cpu"), 1)[0][0][1])

    read(PrefetchLoader(source := persistent(), "cpu"))
    read(source, 1)
    queue = multiprocessing.SimpleQueue()
    for _ in range(2):
        (
            child := multiprocessing.get_context("fork").Process(target=first_draw, args=[queue])
        ).start()
        child.join()
        assert child.exitcode == 0
    assert queue.get() != queue.get()


class Slow(Drawing):
    def __getitem__(self, index):
        time.sleep(0.3 * (index > 0))
        return super().__getitem__(index)


def test_workers_that_are_too_slow_to_tell_are_an_error_for_the_next_wrapper(monkeypatch, capfd):
    monkeypatch.setattr(handover, "PATIENCE_SECONDS", 0.01)
    source = persistent(Slow(), num_workers=1, shuffle=False)
    read(PrefetchLoader(source, "cpu", background=False), 1)
    with pytest.raises(RuntimeError, match="Wrap it once"):
        iter(PrefetchLoader(source, "cpu"))
    assert read(PrefetchLoader(source, "cpu"), 1) and not capfd.readouterr().err


def test_dead_workers_are_not_waited_for(monkeypatch):
    monkeypatch.setattr(handover, "PATIENCE_SECONDS", 1000)
    before = set(multiprocessing.active_children())
    read(loader := PrefetchLoader(source := persistent(num_workers=1), "cpu"))
    (worker,) = set(multiprocessing.active_children()) - before
    os.kill(worker.pid, signal.SIGINT)
    del loader
    assert eventually(lambda: not worker.is_alive())
    assert len(read(PrefetchLoader(source, "cpu"))) == 9
