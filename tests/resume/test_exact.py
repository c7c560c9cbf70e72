"""A resume is exact, or it says that it cannot be."""

import contextlib
import io
import itertools
import os
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from prefetch import PrefetchLoader
from prefetch.resume import plain
from prefetch.source.generators import Generators
from tests.resume import format_1_cases, format_2_cases, zoo
from tests.resume.test_programs import seed_all
from tests.resume.test_resume import Counter, Indices, saved_after, stateful, through_a_file

DATA = range(zoo.LENGTH)
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


def listed(batch):
    return [listed(part) for part in batch] if isinstance(batch, list) else batch.tolist()


def interrupted(make, step=lambda: None):
    """The state after batch 2 of the second epoch, and all later batches of three epochs."""
    seed_all(0)
    loader, seen = PrefetchLoader(make(), "cpu"), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        for index, batch in enumerate(loader):
            step()
            seen.append(listed(batch))
            if (epoch, index) == (1, 1):
                state, seen = through_a_file(loader.state_dict()), []
    return state, seen


def resumed(make, state, step=lambda: None, **options):
    seed_all(1)
    loader, seen = PrefetchLoader(make(), "cpu"), []
    loader.load_state_dict(state, **options)
    for epoch in (1, 2):
        loader.set_epoch(epoch)
        for batch in loader:
            step()
            seen.append(listed(batch))
    return seen


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def distributed(**options):
    module = pytest.importorskip("torchdata.stateful_dataloader.sampler")
    return module.StatefulDistributedSampler(DATA, 1, 0, **options)


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["no workers", "persistent"])
@pytest.mark.parametrize("sampler", [*zoo.SAMPLERS, distributed])
def test_a_hand_written_sampler_resumes_exactly(sampler, options):
    def make():
        return DataLoader(DATA, 2, sampler=sampler(), **options)

    state, rest = interrupted(make)
    with no_warning():
        assert resumed(make, state) == rest


@pytest.mark.parametrize("size", [12, 2_100_000])
def test_what_the_loop_writes_to_a_sampler_in_mid_epoch_is_saved(size):
    class Hardest(zoo.Sized):
        def __init__(self):
            self.losses = torch.zeros(size)

        def __iter__(self):
            return iter(self.losses[:12].argsort(stable=True).tolist())

    def make():
        return PrefetchLoader(DataLoader(DATA, 4, sampler=Hardest()), "cpu")

    batches = iter(loader := make())
    loader.sampler.losses[next(batches)] = 1.0
    (other := make()).load_state_dict(loader.state_dict())
    assert listed([*other, *other]) == listed([*batches, *loader])


def test_what_a_sampler_only_refers_to_is_left_alone():
    class Trainer:
        steps = 0

    def make():
        sampler = zoo.OwnNumpy()
        sampler.trainer, sampler.path = trainer, path
        samplers.append(sampler)
        return DataLoader(DATA, 2, sampler=sampler)

    trainer, path, samplers = Trainer(), "/old/machine", []
    state, rest = interrupted(make, lambda: setattr(trainer, "steps", trainer.steps + 1))
    path = "/new/machine"
    assert resumed(make, state) == rest
    assert (trainer.steps, samplers[-1].path) == (18, path)


def multi_epochs():
    return pytest.importorskip("timm.data.loader").MultiEpochsDataLoader(DATA, 2, shuffle=True)


class Counting(IterableDataset):
    """Shuffles by a count that no checkpoint can reach."""

    def __init__(self, make=int):
        self.seeds, self.make = itertools.count(), make

    def __iter__(self):
        return map(self.make, random.Random(next(self.seeds)).sample(DATA, 12))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DataLoader(DATA, 2, sampler=zoo.Hidden()), r"Hidden drew.*Hidden\.seeds cannot"),
        (lambda: DataLoader(Counting(), 2), "DataLoader gave other batches"),
        (lambda: DataLoader(Counting(lambda i: torch.full((3, 2), i / 2)), 2), "other batches"),
        (multi_epochs, "MultiEpochsDataLoader gave other batches"),
    ],
)
def test_a_replay_that_goes_another_way_raises_unless_told_to_go_on(make, cause):
    state, rest = interrupted(make)
    with pytest.raises(RuntimeError, match=f"after batch 2 of epoch 1: .*{cause}.*strict=False"):
        resumed(make, state, step=pytest.fail)
    with pytest.warns(UserWarning, match=f"not exact: .*{cause}"):
        assert len(resumed(make, state, strict=False)) == len(rest)


def test_a_list_in_another_order_is_noticed():
    loader = PrefetchLoader([1, 3, 2, 4], "cpu")
    loader.load_state_dict(saved_after(PrefetchLoader([1, 2, 3, 4], "cpu"), 2))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="gave other batches"):
            list(loader)


class Endless(torch.utils.data.IterableDataset):
    """Each epoch goes on where the last one stopped."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return itertools.islice(self.numbers, 2)


class Rewinding(Endless):
    def __iter__(self):
        self.rest = iter(self.numbers)
        return self.rest


def multi_epochs():
    return pytest.importorskip("timm.data.loader").MultiEpochsDataLoader(DATA, 4, shuffle=True)


HIDDEN_POSITIONS = {
    "Hidden.seeds": lambda: DataLoader(DATA, sampler=zoo.Hidden()),
    "Endless.numbers": lambda: Endless(itertools.count()),
    "Endless.numbers of a dataset": lambda: DataLoader(Endless(number for number in range(9))),
    "Endless.numbers over a DataLoader": lambda: Endless(iter(DataLoader(DATA))),
    "MultiEpochsDataLoader.iterator": multi_epochs,
}


@pytest.mark.parametrize("name", HIDDEN_POSITIONS)
def test_between_epochs_a_position_that_cannot_be_saved_is_refused(name):
    list(loader := PrefetchLoader(HIDDEN_POSITIONS[name](), "cpu"))
    with pytest.raises(ValueError, match=rf"of {name.split()[0]} cannot be saved.*strict=False"):
        loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="cannot be saved"):
        loader.load_state_dict(loader.state_dict(), strict=False)


class Generating:
    def __iter__(self):
        yield from range(3)


class WithAFile(Rewinding):
    def __init__(self):
        self.numbers, self.file = range(3), io.BytesIO(b"unread")


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


NO_POSITION = {
    "torch's own": lambda: OwnIteration(Rewinding([1]), num_workers=1, persistent_workers=True),
    "list": lambda: Rewinding([1, 2]),
    "generator": lambda: Rewinding(Generating()),
    "DataLoader": lambda: Rewinding(DataLoader(DATA)),
    "file": WithAFile,
    "in workers": lambda: DataLoader(Endless(itertools.count()), num_workers=1),
}


@pytest.mark.parametrize("make", NO_POSITION.values(), ids=NO_POSITION)
def test_an_iterator_that_no_later_epoch_reads_is_no_obstacle(make):
    expected = list(loader := PrefetchLoader(make(), "cpu"))
    (again := PrefetchLoader(make(), "cpu")).load_state_dict(loader.state_dict())
    assert list(again) == expected


def test_a_sampler_that_torchdata_leaves_out_is_refused_unless_told_to_go_on():
    loader = PrefetchLoader(stateful(sampler=zoo.OwnNumpy()), "cpu")
    state = saved_after(loader, 1)
    with pytest.raises(ValueError, match=r"only a count for a OwnNumpy.*strict=False"):
        loader.load_state_dict(state)
    for saved, is_strict in ((state, False), (state | {"version": 2}, True)):
        with pytest.warns(UserWarning, match="only a count for a OwnNumpy"):
            loader.load_state_dict(saved, strict=is_strict)


class Augmented(IterableDataset):
    def __init__(self, noise, has_labels=True):
        self.noise, self.has_labels = noise, has_labels

    def __iter__(self):
        for index in DATA:
            image = torch.full((2, 2), index + self.noise() / 2)
            yield [image, index] if self.has_labels else image


@pytest.mark.parametrize("noise", [random.random, random.SystemRandom().random])
def test_random_augmentation_in_a_stream_is_no_reason_to_refuse(noise):
    def make():
        return DataLoader(Augmented(noise), 2)

    state, rest = interrupted(make, random.random)
    with no_warning():
        assert [labels for _, labels in resumed(make, state)] == [labels for _, labels in rest]


def test_a_stream_of_which_nothing_repeats_is_refused_unless_told_to_go_on():
    def make():
        return DataLoader(Augmented(random.SystemRandom().random, has_labels=False), 2)

    state, rest = interrupted(make)
    with pytest.raises(RuntimeError, match=r"cannot be confirmed.*add an id.*strict=False"):
        resumed(make, state)
    for saved, is_strict in ((state, False), (state | {"version": 2}, True)):
        with pytest.warns(UserWarning, match="cannot be confirmed"):
            batches = resumed(make, saved, strict=is_strict)
        assert np.array_equal(np.floor(batches), np.floor(rest))


def test_a_stream_with_its_own_rng_resumes_exactly():
    class Shuffling:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(torch.from_numpy(self.rng.permutation(12)).view(6, 2))

    state, rest = interrupted(Shuffling)
    assert resumed(Shuffling, state) == rest


def test_a_loader_that_was_built_otherwise_is_exact_or_refused():
    def sharded(seed=0, rank=0, **options):
        sampler = DistributedSampler(DATA, 2, rank, seed=seed)
        return DataLoader(DATA, 2, sampler=sampler, **options)

    state, rest = interrupted(sharded)
    assert resumed(lambda: sharded(seed=7, **PERSISTENT), state) == rest
    with pytest.raises(ValueError, match="shard was 0 of 2, and here it is 1 of 2"):
        resumed(lambda: sharded(rank=1), state)
    state, rest = interrupted(lambda: DataLoader(DATA, 2, shuffle=True))
    assert resumed(lambda: DataLoader(DATA, 2, shuffle=True, num_workers=1), state) == rest
    with pytest.raises(ValueError, match=r"persistent_workers was False.*strict=False"):
        resumed(lambda: DataLoader(DATA, 2, shuffle=True, **PERSISTENT), state)
    got = resumed(lambda: DataLoader(DATA, 2, shuffle=True, **PERSISTENT), state, strict=False)
    assert got[:4] == rest[:4]


@pytest.mark.parametrize("is_told_first", [False, True])
@pytest.mark.parametrize("sampler", [None, zoo.CountsEpochs])
def test_a_save_at_the_last_batch_goes_on_with_the_next_epoch(sampler, is_told_first, device):
    def make():
        options = {"sampler": sampler()} if sampler else {"shuffle": True}
        source = DataLoader(DATA, 4, generator=torch.Generator().manual_seed(0), **options)
        return PrefetchLoader(source, device)

    for _ in (loader := make()):
        if is_told_first:
            loader.set_epoch(1)
        state = loader.state_dict()
    (other := make()).load_state_dict(state)
    other.set_epoch(1)
    with no_warning():
        assert listed([*other, *other]) == listed([*loader, *loader])


class Slow(Indices):
    def __getitem__(self, index):
        time.sleep(0.5 * (index == 4))
        return index


@pytest.mark.parametrize("background", [False, True])
def test_a_timeout_that_the_loop_retried_is_not_a_batch(background):
    def make(timeout):
        torch.manual_seed(0)
        source = DataLoader(Slow(), 4, num_workers=1, timeout=timeout)
        return PrefetchLoader(source, "cpu", background=background, transform=with_noise)

    def with_noise(batch):
        return batch.tolist(), torch.rand(1).item()

    batches, seen, timeouts = iter(loader := make(0.1)), [], 0
    while len(seen) < 2:
        try:
            seen.append(next(batches))
        except RuntimeError as error:
            timeouts += "timed out after 0.1" in str(error)
    (other := make(0)).load_state_dict(loader.state_dict())
    assert timeouts and [*seen, *other] == list(make(0))


def test_litdata_resumes_as_it_does_alone(tmp_path):
    litdata = pytest.importorskip("litdata")
    cache = litdata.streaming.Cache(str(tmp_path), chunk_size=3)
    for index in DATA:
        cache[index] = index
    cache.done(), cache.merge()

    def make():
        dataset = litdata.StreamingDataset(str(tmp_path), shuffle=True)
        return litdata.StreamingDataLoader(dataset, batch_size=2)

    state, rest = interrupted(make)
    assert resumed(make, state) == rest


class Holding(Counter):
    def __init__(self, extra=None):
        super().__init__()
        self.state["extra"] = extra


def test_a_state_may_hold_numpys_arrays_and_generators():
    extra = [np.random.RandomState(1).get_state(), np.float32(2), np.random.default_rng(3)]
    loader = PrefetchLoader(Holding(), "cpu")
    loader.load_state_dict(through_a_file(saved_after(PrefetchLoader(Holding(extra), "cpu"), 1)))
    state, number, rng = loader.loader.state["extra"]
    np.testing.assert_equal((state, number), extra[:2])
    assert type(number) is np.float32 and rng.random() == extra[2].random()


def test_what_could_not_load_fails_at_the_save():
    loader = PrefetchLoader(Holding(zoo.InPlace()), "cpu")
    with pytest.raises(TypeError, match=r"holds a InPlace.*add_safe_globals"):
        saved_after(loader, 1)
    with torch.serialization.safe_globals([zoo.InPlace]):
        loader.load_state_dict(loader.state_dict())
    assert type(loader.loader.state["extra"]) is zoo.InPlace


def test_loading_runs_no_foreign_code(tmp_path):
    class Foreign:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(pickle.UnpicklingError, match="mkdir is not plain data"):
        plain.loads(pickle.dumps(Foreign()))
    assert not (tmp_path / "ran").exists()


def test_the_state_leaves_out_a_samplers_constant_data():
    sampler = zoo.OwnNumpy()
    sampler.labels, sampler.weights = list(range(200_000)), torch.ones(200_000)
    state = saved_after(PrefetchLoader(DataLoader(DATA, 2, sampler=sampler), "cpu"), 2)
    assert len(state["rank_0"]) < 50_000


def test_loading_leaves_alone_the_rngs_that_the_shuffle_does_not_use():
    loader = PrefetchLoader(DataLoader(DATA, 2, shuffle=True), "cpu")
    state = saved_after(loader, 2)
    random.random()
    before = random.getstate()
    loader.load_state_dict(state)
    assert len(list(loader)) == 4 and random.getstate() == before


@pytest.mark.parametrize(
    "draws", [(np.random.randn, np.random.rand), (lambda: random.gauss(0, 1), random.random)]
)
def test_a_global_state_is_followed_through_every_kind_of_draw(draws):
    generators, (normal, uniform) = Generators(), draws
    seed_all(0)
    for draw in (normal, normal, uniform) * 2:
        states, expected = generators.get(), draw()
        assert generators.get() != states
        generators.set(states)
        assert generators.get() == states and draw() == expected


@pytest.mark.parametrize("name", format_1_cases.SOURCES)
def test_states_of_format_1_resume(name):
    if name == "torchdata":
        pytest.importorskip("torchdata")
    state, rest = torch.load(format_1_cases.FILE, weights_only=True)[name]
    loader = PrefetchLoader(format_1_cases.SOURCES[name](), "cpu")
    loader.load_state_dict(state)
    assert state["version"] == 1 and format_1_cases.train(loader, 1) == rest


@pytest.mark.parametrize("name", format_2_cases.SOURCES)
def test_states_of_format_2_resume_and_are_saved_on(name):
    if name == "torchdata":
        pytest.importorskip("torchdata")
    state, rest = torch.load(format_2_cases.FILE, weights_only=True)[name]
    assert state["version"] == 2
    for _ in range(2):
        (loader := format_2_cases.build(name)).load_state_dict(state)
        state = loader.state_dict()
        assert format_1_cases.train(loader, 1) == rest
