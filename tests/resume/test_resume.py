import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from prefetch import PrefetchLoader

WORKERS = {"num_workers": 1}
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Indices(Dataset):
    def __init__(self, length=12):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12).tolist())


class Shuffled:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        self.shuffle(order := list(range(12)))
        return iter(order)


class Counter:
    """Stateful, with a state that aliases what it goes on to change."""

    def __init__(self):
        self.state = {"next": [0]}

    def __iter__(self):
        while self.state["next"][0] < 3:
            self.state["next"][0] += 1
            yield torch.tensor(self.state["next"])
        self.state["next"][0] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def plain(**options):
    return DataLoader(Indices(), **{"batch_size": 4} | options)


def stateful(dataset=None, **options):
    module = pytest.importorskip("torchdata.stateful_dataloader")
    return module.StatefulDataLoader(dataset or Indices(), batch_size=4, **options)


def seeded():
    return torch.Generator().manual_seed(torch.initial_seed())


SOURCES = {
    "shuffled": lambda: plain(shuffle=True),
    "workers": lambda: plain(shuffle=True, **WORKERS),
    "persistent": lambda: plain(shuffle=True, **PERSISTENT),
    "generator": lambda: plain(shuffle=True, generator=seeded()),
    "generator, persistent": lambda: plain(shuffle=True, generator=seeded(), **PERSISTENT),
    "distributed": lambda: plain(sampler=DistributedSampler(Indices(), 1, 0)),
    "python's shuffle": lambda: plain(sampler=Shuffled(random.shuffle)),
    "numpy's shuffle": lambda: plain(sampler=Shuffled(np.random.shuffle), **WORKERS),
    "no batch size": lambda: DataLoader(torch.arange(3), batch_size=None, shuffle=True),
    "subclass": lambda: type("Own", (DataLoader,), {})(Indices(), 4, shuffle=True, **PERSISTENT),
    "iterable dataset": lambda: DataLoader(Stream(), batch_size=4),
    "list": lambda: list(torch.arange(3)),
    "own state": Counter,
    "torchdata": lambda: stateful(shuffle=True),
    "torchdata, workers": lambda: stateful(shuffle=True, num_workers=2),
}


def with_noise(batch):
    return batch.cpu().tolist(), torch.rand(1).item()


def start(make, seed, device="cpu"):
    """As a new process would: with generators that know nothing of the first run."""
    torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
    return PrefetchLoader(make(), device, transform=with_noise)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(loader, first_epoch=0, saves=None):
    seen = []

    def save(epoch):
        if saves is not None:
            saves.append((len(seen), epoch, through_a_file(loader.state_dict())))

    save(0)
    for epoch in range(first_epoch, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append(batch)
            save(epoch)
        save(epoch + 1)
    return seen


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_save_at_any_point_goes_on_as_the_uninterrupted_run(make, device):
    saves = []
    whole = train(start(make, 0, device), saves=saves)
    assert len(whole) == 6
    for count, epoch, state in saves:
        loader = start(make, 1, device)
        loader.load_state_dict(state)
        assert train(loader, epoch) == whole[count:], f"saved after {count} batches"


@pytest.mark.parametrize("name", ["shuffled", "generator", "distributed", "no batch size", "list"])
def test_some_of_those_saves_are_behind_a_batch_that_was_read_ahead(name, accelerator):
    issued = []
    batches = iter(PrefetchLoader(SOURCES[name](), accelerator, transform=issued.append))
    next(batches), next(batches)
    assert len(issued) == 3


@pytest.mark.parametrize("name", ["shuffled", "persistent", "generator", "distributed"])
def test_saving_changes_nothing(name):
    assert train(start(SOURCES[name], 0), saves=[]) == train(start(SOURCES[name], 0))


@pytest.mark.parametrize("name", ["persistent", "generator", "distributed", "torchdata"])
def test_a_save_after_the_last_batch_may_resume_at_the_next_epoch(name):
    """As in Lightning, which counts batches and never asks for one past the end."""
    first, resumed = start(SOURCES[name], 0), start(SOURCES[name], 0)
    first.set_epoch(0)
    state = saved_after(first, 3)
    expected = train(first, first_epoch=1)
    torch.manual_seed(1)
    resumed.load_state_dict(state)
    assert train(resumed, first_epoch=1) == expected


def saved_after(loader, count):
    assert len(list(itertools.islice(loader, count))) == count
    return loader.state_dict()


def test_leaving_the_rest_of_a_saved_epoch_is_warned_of():
    loader = PrefetchLoader(plain(), "cpu")
    loader.load_state_dict(saved_after(loader, 1))
    loader.set_epoch(5)
    with pytest.warns(UserWarning, match="at batch 1 of epoch 0"):
        assert len(list(loader)) == 3


def test_an_epoch_told_to_the_sampler_alone_is_restored():
    loader = start(SOURCES["distributed"], 0)
    loader.sampler.set_epoch(7)
    batches = iter(loader)
    next(batches)
    resumed = start(SOURCES["distributed"], 1)
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(batches) and resumed.sampler.epoch == 7


def test_skipped_samples_are_not_loaded():
    loaded = []

    class Logged(Indices):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    resumed = PrefetchLoader(DataLoader(Logged(), 4), "cpu")
    resumed.load_state_dict(saved_after(PrefetchLoader(plain(), "cpu"), 2))
    assert [batch.tolist() for batch in resumed] == [loaded] == [[8, 9, 10, 11]]


@pytest.mark.parametrize("make", [plain, lambda **options: stateful(**options)])
def test_nothing_stale_follows_a_load(make):
    state = saved_after(PrefetchLoader(make(**WORKERS), "cpu"), 2)
    loader = PrefetchLoader(make(**WORKERS), "cpu")
    assert len(loader) == 3
    stale = iter(loader)
    next(stale)
    loader.load_state_dict(state)
    loader.load_state_dict(loader.state_dict())  # saved again before anything is read
    assert [batch.tolist() for batch in loader] == [[8, 9, 10, 11]]
    with pytest.raises(RuntimeError, match="a state was loaded"):
        next(stale)


def test_a_look_at_another_iterator_does_not_move_the_saved_position():
    loader = PrefetchLoader(stateful(), "cpu")
    batches = iter(loader)
    next(batches), next(iter(loader)), next(batches)
    resumed = PrefetchLoader(stateful(), "cpu")
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[8, 9, 10, 11]]


def test_an_error_counts_as_a_batch():
    def source():
        return PrefetchLoader(map(lambda n: 6 // n, [1, 0, 2, 3]), "cpu")  # noqa: C417

    batches = iter(loader := source())
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    (resumed := source()).load_state_dict(loader.state_dict())
    assert list(resumed) == [3, 2]


def test_a_source_that_ends_too_soon_is_an_error():
    loader = PrefetchLoader(iter([1]), "cpu")
    loader.load_state_dict(saved_after(PrefetchLoader(iter([1, 2, 3]), "cpu"), 2))
    with pytest.raises(RuntimeError, match="the source ended after 1"):
        list(loader)


def test_a_source_that_cannot_save_fails_only_when_asked():
    class Unwilling(Counter):
        def state_dict(self):
            raise NotImplementedError("not this one")

    loader = PrefetchLoader(Unwilling(), "cpu")
    assert len(list(loader)) == 3
    with pytest.raises(NotImplementedError, match="not this one"):
        loader.state_dict()


def state_of(source):
    return saved_after(PrefetchLoader(source, "cpu"), 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state | {"version": 4}, "format version 4.*Upgrade"),
        (lambda state: state | {"rank_0": state["rank_0"][:-1] + b"?"}, "damaged"),
        (lambda state: state | {"rank_0": None}, "damaged"),
        (lambda state: {"version": 1, "rank_1": state["rank_0"]}, "for rank_1, not rank_0"),
        (lambda state: {"_num_yielded": 3}, "not a PrefetchLoader's state"),
        (lambda state: None, "not a PrefetchLoader's state"),
        (lambda state: state_of(plain(batch_size=2)), "batch size was 2, and here it is 4"),
        (lambda state: state_of(DataLoader(Indices(9), 4)), "length was 9"),
        (lambda state: state_of(plain(shuffle=True)), "RandomSampler"),
        (lambda state: state_of(Counter()), "another loader"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(spoil, message):
    loader = PrefetchLoader(plain(), "cpu")
    batches = iter(loader)
    next(batches)
    state = spoil(before := loader.state_dict())
    random_state = torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert torch.equal(random_state, torch.get_rng_state())
    assert [batch[0] for batch in batches] == [4, 8] and before.keys() == {"version", "rank_0"}


def test_a_count_cannot_resume_unordered_delivery():
    loader = PrefetchLoader(plain(in_order=False, **WORKERS), "cpu")
    with pytest.raises(ValueError, match="in_order=False"):
        loader.load_state_dict(saved_after(loader, 1))


def test_a_state_of_format_1_resumes_as_its_run_went_on():
    loader = PrefetchLoader(DataLoader(range(12), 4, shuffle=True), "cpu", transform=with_noise)
    loader.load_state_dict(torch.load(Path(__file__).with_name("format_1.pt"), weights_only=True))
    assert [*loader, *loader] == [
        ([10, 4, 2, 0], 0.5999549627304077),
        ([1, 6, 3, 7], 0.4620663523674011),
        ([5, 3, 11, 1], 0.5270251035690308),
        ([2, 0, 8, 10], 0.4108661413192749),
        ([9, 4, 6, 7], 0.07204455137252808),
    ]
