"""The wrapper draws, waits and follows writes when the plain loader does."""

import itertools
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, RandomSampler

from prefetch import PrefetchLoader
from tests.engine.support import assert_as_plain
from tests.resume.zoo import ShufflesWhenTold

DATA = range(12)
WORKERS = {"num_workers": 1}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def listed(batches):
    return [batch.tolist() for batch in batches]


def test_seeding_before_each_iter_pairs_two_loaders(device):
    def program(wrap):
        iterators = []
        for _ in range(2):
            torch.manual_seed(0)
            iterators.append(iter(wrap(DataLoader(DATA, 4, shuffle=True, **WORKERS))))
        return [listed(pair) for pair in zip(*iterators, strict=True)]

    assert all(images == masks for images, masks in assert_as_plain(program, device))


@pytest.mark.parametrize("options", [{}, WORKERS, PERSISTENT])
@pytest.mark.parametrize("sampler", [lambda: DistributedSampler(DATA, 1, 0), ShufflesWhenTold])
def test_set_epoch_may_come_between_iter_and_next(sampler, options):
    def run(is_late):
        torch.manual_seed(0)
        loader, seen = PrefetchLoader(DataLoader(DATA, 4, sampler=sampler(), **options), "cpu"), []
        for epoch, told in ((3, loader), (4, loader.sampler)):
            batches = iter(loader) if is_late else loader
            told.set_epoch(epoch)
            seen += [*listed(batches), torch.rand(1).item(), loader.stats.epoch]
        return seen

    assert run(is_late=True) == run(is_late=False)


def test_a_load_or_a_close_may_come_between_iter_and_next():
    loader = PrefetchLoader(DataLoader(DATA, 4, shuffle=True, **PERSISTENT), "cpu")
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), listed(batches)
    batches = iter(loader)
    loader.load_state_dict(state)
    iter(loader)  # frameworks make one only to see that they can
    assert listed(batches) == rest
    batches = iter(loader)
    loader.close()
    assert len(listed(batches)) == 3


@pytest.mark.parametrize(("size", "replacement"), [(8, False), (7, False), (32, True)])
def test_a_generator_that_the_loop_shares_gives_the_plain_draws(size, replacement):
    def program(wrap):
        shared, seen = torch.Generator().manual_seed(0), []
        sampler = RandomSampler(range(size * 8 - size % 2), replacement, generator=shared)
        loader = wrap(DataLoader(range(256), size, sampler=sampler, **PERSISTENT))
        for batch in itertools.chain(loader, loader):
            time.sleep(0.005)  # so that the reader is ahead
            seen += [batch.tolist(), torch.rand(1, generator=shared).item()]
        threads.append(getattr(loader, "stats", None) and loader.stats.paths["reader_thread"])
        return seen

    threads = []
    assert_as_plain(program)
    assert threads[1] == "on"


class Lazily:
    """A one-shot iterator, whose `__iter__` does more than return itself."""

    def __init__(self):
        self.numbers, self.loops = None, 0

    def __iter__(self):
        self.numbers, self.loops = self.numbers or itertools.count(), self.loops + 1
        return self

    def __next__(self):
        return next(self.numbers)


class Plainly:
    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        """A docstring and a local variable are no reason to stop reading ahead."""
        itself = self
        return itself

    __next__ = Lazily.__next__


@pytest.mark.parametrize("background", [None, True])
@pytest.mark.parametrize("kind", [Lazily, Plainly])
def test_a_break_loses_nothing_of_a_one_shot_iterator(kind, background, device):
    loader = PrefetchLoader(kind(), device, background=background)
    assert [number for _ in range(3) for number in itertools.islice(loader, 3)] == list(range(9))
    assert (loader.stats.paths["reader_thread"] == "on") == (bool(background) and kind is Plainly)


class Stalling(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        time.sleep(0.9 * (index == 1))
        return index


@pytest.mark.parametrize("background", [False, True])
def test_only_the_loops_own_waiting_counts_towards_a_timeout(background, device):
    source = DataLoader(Stalling(), timeout=0.6, **WORKERS)
    seen = []
    for batch in PrefetchLoader(source, device, background=background):
        time.sleep(0.6 * (not seen))
        seen.append(batch.item())
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("options", [{}, WORKERS, PERSISTENT])
def test_a_write_has_the_effect_that_it_has_on_the_plain_loader(options):
    def program(wrap):
        loader = wrap(DataLoader(DATA, 4, shuffle=True, **options))
        seen = listed(loader)
        for owner, name, value in [
            (loader, "collate_fn", lambda samples: -torch.tensor(samples)),
            (loader.batch_sampler, "batch_size", 6),
            (loader.sampler, "generator", torch.Generator().manual_seed(1)),
            (loader, "_iterator", None),
            (loader, "collate_fn", lambda samples: 2 * torch.tensor(samples)),
            (loader, "num_workers", 0),
        ]:
            setattr(owner, name, value)
            seen += listed(loader)
        with pytest.raises(ValueError, match="should not be set"):
            loader.batch_size = 2
        return seen

    assert_as_plain(program)
