"""Subclasses of DataLoader run as a private copy, and the user's object stays right."""

import gc
import itertools
import time

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from prefetch import PrefetchLoader, optimize
from prefetch.dataloader_private import torchdatas_batches
from prefetch.extension import Extension
from tests.engine.support import assert_as_plain
from tests.support import Numbered, labels_of, worker_pids

WORKERS = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


class Marking(Extension):
    def changes(self, loader):
        collate = loader.collate_fn
        return {"collate_fn": lambda samples: (collate(samples), "marked")}


def marked(source):
    return PrefetchLoader(source, "cpu", _extension=Marking())


def stateful():
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def shuffled(kind=None, **options):
    kind = kind or stateful()
    torch.manual_seed(0)
    return kind(Numbered(12), 4, shuffle=True, **options)


class Own(DataLoader):
    deaths = 0

    @property
    def collate_fn(self):
        return lambda samples: default_collate(samples[::-1])

    @collate_fn.setter
    def collate_fn(self, _):
        pass

    def __del__(self):
        Own.deaths += 1


class Eager(DataLoader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        iter(self)


@pytest.mark.parametrize("kind", [Own, None], ids=["own", "stateful"])
def test_a_subclass_gets_the_setup_and_shared_buffers(kind):
    plain = shuffled(kind, num_workers=1)
    expected = labels_of([*plain, *plain])
    loader = marked(shuffled(kind, num_workers=1))
    gc.collect()
    deaths = Own.deaths
    batches, marks = zip(*loader, *loader, strict=True)
    assert labels_of(batches) == expected and set(marks) == {"marked"}
    assert loader.stats.paths["shared_buffers"].startswith("on") and Own.deaths == deaths


def test_a_subclass_that_iterates_in_its_own_way_is_read_as_it_is():
    class Reversed(DataLoader):
        def _get_iterator(self):
            return reversed(list(super()._get_iterator()))

    loader = marked(Reversed(Numbered(8), 4, num_workers=1))
    assert labels_of(loader) == [[4, 5, 6, 7], [0, 1, 2, 3]]
    assert "does not iterate as" in loader.stats.paths["shared_buffers"]


def test_workers_that_a_subclass_has_started_are_used():
    expected = labels_of(shuffled(Eager, **WORKERS[2]))
    loader = PrefetchLoader(shuffled(Eager, **WORKERS[2]), "cpu")
    workers = worker_pids()
    assert labels_of(loader) == expected and worker_pids() <= workers


@pytest.mark.parametrize("options", WORKERS)
def test_the_users_stateful_loader_answers_for_the_last_batch_yielded(options):
    source = shuffled(**options)
    seen, states = [], []
    for batch in (loader := PrefetchLoader(source, "cpu")):
        seen += labels_of([batch])
        states.append(source.state_dict())
    states.append(source.state_dict())
    following = labels_of(loader)
    for state, rest in zip(states, [seen[1:], seen[2:], [], following], strict=True):
        (plain := shuffled(**options)).load_state_dict(state)
        assert labels_of(plain) == rest
    source.load_state_dict(states[0])
    assert labels_of(loader) == seen[1:]
    assert sorted(itertools.chain(*labels_of(source))) == list(range(12))


@pytest.mark.parametrize("options", WORKERS[:2])
def test_an_epoch_that_state_dict_has_started_is_the_one_that_is_read(options):
    expected = labels_of(shuffled(**options))
    for wrap, unmark in ((marked, lambda b: b[0]), (PrefetchLoader, lambda b: b)):
        (source := shuffled(**options)).state_dict()
        assert labels_of(map(unmark, wrap(source))) == expected


class Draws:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + torch.rand(1)


class ShuffledAtOnce(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.rand(6))


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
@pytest.mark.parametrize("options", WORKERS)
@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("kind", [Draws, ShuffledAtOnce])
def test_the_draws_of_an_epoch_that_state_dict_has_started(kind, has_generator, options, wrap):
    def program(wrap):
        rng = torch.Generator().manual_seed(1) if has_generator else None
        source = stateful()(kind(), shuffle=kind is Draws, generator=rng, **options)
        source.state_dict()
        loader, seen = wrap(source), []
        for batch in itertools.chain(loader, loader):
            time.sleep(0.002)  # so that a thread is ahead
            seen += batch.item(), torchdatas_batches(source.state_dict())
        return seen, torch.rand(1, generator=rng).item()

    assert_as_plain(program, wrap=wrap)


def test_what_a_subclass_adds_to_torchdatas_state_is_kept():
    class Tagged(stateful()):
        def state_dict(self):
            return {"tagged": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["tagged"])

    batches = iter(loader := PrefetchLoader(shuffled(Tagged, num_workers=1), "cpu"))
    next(batches)
    resumed = PrefetchLoader(shuffled(Tagged, num_workers=1), "cpu")
    resumed.load_state_dict(loader.state_dict())
    assert labels_of(resumed) == labels_of(batches)
