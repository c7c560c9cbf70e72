"""A resumed run gets the draws of a dataset's own RNGs, wherever and whenever it makes them."""

import gc
import io
import multiprocessing
import os
import random
import time
import weakref
from enum import StrEnum
from functools import cached_property, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset

from prefetch import PrefetchLoader, optimize
from prefetch.resume import dataset_rngs
from prefetch.resume.flags import flag_of
from prefetch.resume.restoring import RestoredRngs
from tests.engine.support import assert_as_plain
from tests.resume import zoo
from tests.resume.test_programs import seed_all
from tests.resume.test_resume import through_a_file
from tests.resume.test_workers import read
from tests.source.test_copying import stateful
from tests.vision.test_loaders import web_loader

GLOBAL_RNG, IS_SEEDED = None, False


class Seven(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return torch.tensor([index, self.draw(index), random.random(), torch.rand(1).item()])


class Eager(Seven):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def draw(self, index):
        return self.rng.random()


class WithItsFirstSample(Seven):
    rng = None

    def draw(self, index):
        if self.rng is None:
            self.rng, self.table = np.random.default_rng(random.getrandbits(9)), list(range(7))
            self.length = len(self.table)
        return self.rng.random() + self.table[index]


class Failing(WithItsFirstSample):
    def draw(self, index):
        return super().draw(index) / (1 // (index % 2) + 1)


class ForEachShard(Seven):
    def __init__(self):
        self.rngs, self.count = {}, random.Random(0)

    def draw(self, index):
        rng = self.rngs.setdefault(index // 2, np.random.RandomState(index // 2))
        return rng.rand() + self.count.random()


class ForEachSample(Seven):
    def draw(self, index):
        self.rng = random.Random(index)
        return self.rng.random()


class InASlot(Seven):
    class Step:
        __slots__ = ("rng",)

    def __init__(self):
        self.step = self.Step()

    def draw(self, index):
        self.step.rng = getattr(self.step, "rng", None) or torch.Generator()
        return torch.rand(1, generator=self.step.rng).item()


class InAGlobal(Seven):
    def __init__(self):
        globals()["GLOBAL_RNG"] = None

    def draw(self, index):
        global GLOBAL_RNG
        GLOBAL_RNG = GLOBAL_RNG or random.Random(0)
        return GLOBAL_RNG.random()


class InItsClass(Eager):
    def __init__(self):
        InItsClass.rng = random.Random(0)


class InFunctions(Seven):
    def __init__(self):
        first, second, third = map(random.Random, range(3))

        def draw(given, index, default=second):
            return first.random() + default.random() + given.random()

        self.draw = partial(draw, third)


class Cached(Seven):
    @cached_property
    def rng(self):
        return random.Random(random.random())

    draw = Eager.draw


class ByEnum(Seven):
    Split = StrEnum("Split", ["train"])

    def __init__(self):
        self.rngs = {self.Split.train: random.Random(0)}

    def draw(self, index):
        return self.rngs[self.Split.train].random()


class BehindRecords(Seven):
    def __init__(self):
        self.records = [[SimpleNamespace() for _ in range(12)] for _ in range(300)]
        self.steps = [[[SimpleNamespace(rng=random.Random(0))]]]

    def draw(self, index):
        return self.steps[0][0][0].rng.random()


class InRecords(Seven):
    def __init__(self):
        self.shards = [SimpleNamespace(rng=random.Random(seed)) for seed in range(150)]

    def draw(self, index):
        return self.shards[-1].rng.random()


class Unseeded(Eager):
    def __init__(self):
        self.rng = random.Random(random.random())


class Seldom(Seven):
    def draw(self, index):
        return np.random.rand() if index == 3 else 0


class NoisyCollate:
    """Makes its RNG with its first batch, as transformers' collators do."""

    rng = None

    def __call__(self, samples):
        self.rng = self.rng or random.Random(0)
        return torch.stack(samples) + self.rng.random()


WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}
by_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


def assert_resumes(make, wrap=PrefetchLoader, device="cpu"):
    def build(seed):
        seed_all(seed)
        np.random.seed(0)  # Until something has drawn from it, it is the program's to seed.
        return wrap(make(), device)

    plain = build(0).loader
    expected, loader, seen = [*read(plain), *read(plain), *read(plain)], build(0), []
    for limit in (1, 3, None, 0, 1, 5, None, None):  # None ends an epoch, of 7 batches
        seen += read(loader, limit=limit) if limit != 0 else ()
        state = through_a_file(loader.state_dict())
        (loader := build(len(seen))).load_state_dict(state)
    assert seen == expected


@by_workers
@pytest.mark.parametrize("kind", [WithItsFirstSample, ForEachShard])
def test_rngs_that_are_made_late(kind, workers, device):
    assert_resumes(lambda: DataLoader(kind(), shuffle=True, **workers), optimize, device)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "kind",
    [
        Failing,
        ForEachSample,
        InASlot,
        InAGlobal,
        InItsClass,
        InFunctions,
        Seldom,
        Cached,
        ByEnum,
        BehindRecords,
        InRecords,
        Unseeded,
    ],
)
def test_rngs_in_other_places(kind, workers):
    assert_resumes(lambda: DataLoader(kind(), num_workers=workers))


@by_workers
def test_a_collate_functions_rng(workers):
    assert_resumes(lambda: DataLoader(Eager(), collate_fn=NoisyCollate(), **workers))


@by_workers
@pytest.mark.parametrize("steps", [1, 3])
def test_torchdatas_loader(steps, workers):
    options = {"shuffle": True, "snapshot_every_n_steps": steps} | workers
    assert_resumes(lambda: stateful()(WithItsFirstSample(), **options))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_stream_that_makes_its_rng_as_it_begins(is_made_anew, workers):
    class Stream(IterableDataset):
        rng = None

        def __iter__(self):
            if is_made_anew or self.rng is None:
                self.rng = random.Random(random.random())
            for index in range(7):
                yield torch.tensor([index, self.rng.random()])

    assert_resumes(lambda: DataLoader(Stream(), **workers))


class ForEachEpoch(Seven):
    """Makes its RNG as it notices a new epoch, which the loop shares with the workers."""

    rng = seeded_for = None

    def __init__(self):
        self.epoch = multiprocessing.RawValue("i")

    def begin_epoch(self, epoch):
        self.epoch.value = epoch

    def draw(self, index):
        if self.seeded_for != self.epoch.value:
            self.seeded_for = self.epoch.value
            self.seed()
        return self.rng.random()

    def seed(self):
        self.rng = random.Random(self.seeded_for)


class SeededInPlace(ForEachEpoch):
    def __init__(self):
        super().__init__()
        self.rng = random.Random(9)

    def seed(self):
        self.rng.seed(self.seeded_for)


class ForEachProcess(ForEachEpoch):
    def draw(self, index):
        if self.seeded_for != os.getpid():
            self.seeded_for, self.rng = os.getpid(), random.Random(0)
        return self.rng.random()


class ForEachPass(Seven):
    """As `ForEachEpoch`, under no name that tells, with a count of its samples."""

    def __init__(self):
        self.shared, self.key, self.count = multiprocessing.RawValue("i"), "none yet", 0

    def __getattr__(self, name):
        if name != "begin_epoch":
            raise AttributeError(name)
        return partial(setattr, self.shared, "value")

    def draw(self, index):
        self.count += 1
        if self.key != (key := (os.getpid(), self.shared.value)):
            self.key, self.rng = key, random.Random(self.shared.value)
        return self.rng.random()


class OnceBesideAnEpoch(ForEachEpoch):
    """Notes the epoch, and a number that differs in each run, but makes its RNG only once."""

    def draw(self, index):
        self.last_epoch = self.epoch.value
        if self.rng is None:
            self.rng, self.began = random.Random(0), time.monotonic_ns()
        return self.rng.random() + (self.began < 0)


class SeededOnceInPlace(SeededInPlace):
    is_seeded = False

    def draw(self, index):
        if not self.is_seeded:
            self.is_seeded = True
            self.rng.seed(0)
        return self.rng.random()


class ResetByTheLoop(Seven):
    rng, seed = None, 0

    def __getattr__(self, name):
        if name != "begin_epoch":
            raise AttributeError(name)
        return lambda number: vars(self).update(seed=number, rng=None)

    def draw(self, index):
        self.rng = self.rng or random.Random(self.seed)
        return self.rng.random()


class ShardsResetByTheLoop(ForEachShard):
    def begin_epoch(self, number):
        self.rngs = {}


class MadeByTheLoop(Seven):
    draw = Eager.draw

    def begin_epoch(self, epoch):
        self.rng = random.Random(epoch)


class SeedingAGlobalRng(ResetByTheLoop):
    def draw(self, index):
        if not self.rng:
            self.rng = np.random.seed(self.seed) or True
        return np.random.rand()


class NotedInAGlobal(SeededInPlace):
    def __init__(self):
        super().__init__()
        globals()["IS_SEEDED"] = False

    def draw(self, index):
        global IS_SEEDED
        IS_SEEDED = IS_SEEDED or not self.rng.seed(0)
        return self.rng.random()


class SeededAsItOpens(SeededInPlace):
    file = None

    def draw(self, index):
        self.file = self.file or (self.rng.seed(0), io.BytesIO())[1]
        return self.rng.random()


class KeyedByText(SeededInPlace):
    def draw(self, index):
        if self.seeded_for != (key := (f"train-{self.epoch.value}", None, np.int64(0))):
            self.seeded_for, self.rng = key, random.Random(key[0])
        return self.rng.random()


def resumed_and_plain(make, batches, strict=True):
    """The batches of three epochs, with a resume after so many of the second."""

    def epoch(loader, number, limit=None):
        for dataset in getattr(loader.dataset, "datasets", [loader.dataset]):
            dataset.begin_epoch(number)
        return list(read(loader, limit))

    def build():
        seed_all(0)
        return PrefetchLoader(make(), "cpu")

    plain = build().loader
    expected = [batch for number in range(3) for batch in epoch(plain, number)]
    seen = epoch(loader := build(), 0) + epoch(loader, 1, batches)
    state = loader.state_dict()
    (loader := build()).load_state_dict(state, strict=strict)
    seen += epoch(loader, 1) if batches else []
    return seen + epoch(loader, 2), expected


@by_workers
@pytest.mark.parametrize(
    "kind",
    [
        *(SeededInPlace, KeyedByText, MadeByTheLoop, ResetByTheLoop, ShardsResetByTheLoop),
        *(ForEachProcess, SeededOnceInPlace, SeedingAGlobalRng, NotedInAGlobal, SeededAsItOpens),
    ],
)
@pytest.mark.parametrize("batches", [1, 4, 7, None])
def test_a_dataset_that_seeds_as_it_loads(batches, kind, workers):
    seen, expected = resumed_and_plain(lambda: DataLoader(kind(), **workers), batches)
    assert seen == expected


@by_workers
@pytest.mark.parametrize("kind", [ForEachEpoch, ForEachPass, OnceBesideAnEpoch])
@pytest.mark.parametrize("batches", [4, 7, None])
def test_an_rng_that_is_made_late_beside_an_epochs_number(batches, kind, workers):
    run = partial(resumed_and_plain, lambda: DataLoader(kind(), **workers), batches)
    is_strict = batches == 4 and kind is not OnceBesideAnEpoch
    is_strict |= batches != 4 and workers == WORKERS["workers"]
    if not is_strict:  # Nothing tells the last kind from the others.
        with pytest.raises(RuntimeError, match=r"may seed anew.*__init__.*strict=False"):
            run()
    seen, expected = run(strict=is_strict)
    assert seen == expected or (kind is OnceBesideAnEpoch and not is_strict)


@by_workers
@pytest.mark.parametrize("kind", [ForEachProcess, SeededOnceInPlace, SeededInPlace])
def test_parts_that_seed_in_different_batches(kind, workers):
    def make():
        parts = ConcatDataset([kind(), kind()])
        return DataLoader(parts, batch_sampler=[[0], [1], [7], [8]] * 3, **workers)

    for batches in (2, 4):
        seen, expected = resumed_and_plain(make, batches)
        assert seen == expected


@pytest.mark.parametrize("kind", [ForEachProcess, SeededOnceInPlace, SeededInPlace])
def test_a_batch_with_a_part_that_has_seeded_and_one_that_has_not_is_refused(kind):
    def make():
        parts = ConcatDataset([kind(), kind()])
        return DataLoader(parts, batch_sampler=[[0], [1, 7]], num_workers=1)

    with pytest.raises(RuntimeError, match=r"sets dataset\.datasets\.1\."):
        resumed_and_plain(make, 1)


class TwoInPlace(SeededOnceInPlace):
    other_is_seeded = False

    def draw(self, index):
        if index == 2 and not self.other_is_seeded:
            self.other_is_seeded = not self.rng.seed(1)
        return super().draw(index)


class ShardsThatStay(ForEachShard):
    begin_epoch = staticmethod(id)


@pytest.mark.parametrize("kind", [TwoInPlace, ShardsThatStay])
def test_a_batch_with_two_setups_of_which_one_is_due_is_refused(kind):
    with pytest.raises(RuntimeError, match=r"sets dataset\.(other_is_seeded|rngs\.1)"):
        resumed_and_plain(lambda: DataLoader(kind(), batch_sampler=[[0], [1, 2]], num_workers=1), 1)


class NotingTheEpoch(ForEachEpoch):
    def draw(self, index):
        self.seeded_for = self.epoch.value
        return 0


def test_a_number_in_another_part_is_in_doubt_only_if_a_global_rng_is_seeded():
    def make(kind):
        parts = ConcatDataset([kind(), NotingTheEpoch()])
        return DataLoader(parts, batch_sampler=[[0, 7]], **WORKERS["persistent"])

    seen, expected = resumed_and_plain(partial(make, ForEachProcess), None)
    assert seen == expected
    with pytest.raises(RuntimeError, match=r"sets dataset\.datasets\.1\.seeded_for"):
        resumed_and_plain(partial(make, SeedingAGlobalRng), None)


@by_workers
def test_a_chain_of_resumes_keeps_the_flags_of_a_part_that_was_not_loaded(workers):
    def make():
        parts = ConcatDataset([SeededOnceInPlace(), Eager()])
        return DataLoader(parts, sampler=[0, 7, 8, 9, 1, 2, 10], **workers)

    assert_resumes(make)


def test_the_process_that_forks_the_workers_loads_no_sample():
    def build():
        return PrefetchLoader(DataLoader(SeededAsItOpens(), num_workers=1), "cpu")

    (loader := build()).dataset.is_training = True
    (resumed := build()).load_state_dict(loader.state_dict())
    assert resumed.dataset.file is None


class Seeking(Seven):
    """Seeks only where it has to, as readers of video do."""

    rng = file = None
    position = 0
    begin_epoch = staticmethod(id)

    def __getitem__(self, index):
        if self.rng is None:
            self.rng, self.file = random.Random(0), io.BytesIO(bytes(range(7)))
        if self.position != index:
            self.file.seek(index)
        self.position = index + 1
        return torch.tensor([self.file.read(1)[0], self.rng.random()])


@by_workers
@pytest.mark.parametrize("batches", [1, 3, None])
def test_a_position_in_a_file_is_left_to_the_dataset(batches, workers):
    order = [[0, 1], [2, 3], [4, 5], [6, 2]]
    seen, expected = resumed_and_plain(
        lambda: DataLoader(Seeking(), batch_sampler=order, **workers), batches
    )
    assert seen == expected


def test_a_list_as_the_dataset_beside_a_collate_functions_rng():
    assert_resumes(lambda: DataLoader(list(torch.ones(7, 1)), collate_fn=NoisyCollate()))


def test_a_flag_reads_a_scalar_only_on_the_cpu(accelerator):
    one = torch.tensor(1)
    scalars = one, one + 1, np.int64(1), 10**5000, one.to(accelerator)
    *numbers, kind = map(flag_of, scalars)
    assert kind == "Tensor" and len(set(numbers)) == 4 and set(map(type, numbers)) == {int}


def test_true_is_not_the_first_process(monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    assert (flag_of(True), flag_of(1)) == ("True", "this process")


def test_an_rng_that_the_loop_may_have_reset_is_refused():
    class Late(Seven):
        rng = None

        def draw(self, index):
            self.rng = self.rng or (random.Random(0) if index == 3 else None)
            return self.rng.random() if index == 3 else 0

    list(loader := PrefetchLoader(DataLoader(Late()), "cpu"))
    state, expected = loader.state_dict(), list(read(loader))
    (resumed := PrefetchLoader(DataLoader(Late()), "cpu")).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"reset dataset\.rng.*strict=False"):
        iter(resumed)
    resumed.load_state_dict(state, strict=False)
    assert list(read(resumed)) == expected


class Counting(Eager):
    epoch = count = 0

    def draw(self, index):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@by_workers
def test_a_dataset_with_a_state_of_its_own_loads_nothing_twice(workers):
    assert_resumes(lambda: stateful()(Counting(), **workers))


def test_the_search_keeps_no_dataset_alive():
    def make():
        (dataset := Eager()).step = lambda: dataset.rng
        dataset_rngs.DatasetRngs(DataLoader(dataset)).get()
        return weakref.ref(dataset)

    alive = make()
    gc.collect()
    assert alive() is None


def test_a_torchdata_loader_that_has_run_keeps_the_saved_epoch_of_its_sampler():
    class ByEpoch(zoo.Sized):
        def __init__(self):
            self.epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch])

    (loader := PrefetchLoader(stateful()(range(9), sampler=ByEpoch()), "cpu")).set_epoch(3)
    list(loader)
    loader.load_state_dict(loader.state_dict())
    assert list(read(loader)) == [[3]]


def test_a_dataset_without_rngs_loads_nothing_twice():
    class Plain(Seven):
        epoch = count = 0
        draw = Counting.draw

    list(read(loader := PrefetchLoader(DataLoader(Plain()), "cpu"), 2))
    loader.load_state_dict(loader.state_dict())
    assert len(list(loader)) == 5 and loader.dataset.count == 7


def test_a_stream_awaits_no_rng_as_it_cannot_load_a_batch_twice():
    rngs = RestoredRngs(DataLoader(ChainDataset([])))
    rngs.set({("dataset", "rng"): random.Random()})
    assert not rngs.is_behind


def test_a_state_that_is_saved_before_a_resumed_worker_has_begun():
    def build(init=None):
        return PrefetchLoader(DataLoader(Eager(), num_workers=2, worker_init_fn=init), "cpu")

    list(read(batches := iter(loader := build()), 2))
    state, rest = loader.state_dict(), list(read(batches))
    (loader := build(lambda worker: time.sleep(worker / 2))).load_state_dict(state)
    next(batches := iter(loader))
    (resumed := build()).load_state_dict(loader.state_dict())
    assert list(read(resumed)) == rest[1:]


def test_a_state_given_to_torchdata_itself_resumes_as_without_us():
    def program(wrap):
        list(source := stateful()(Eager()))
        (resumed := stateful()(Eager())).load_state_dict(source.state_dict())
        return list(read(wrap(resumed)))

    assert_as_plain(program)


class OwnIteration(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Holder:
    def __init__(self, *arguments, **options):
        self.loader = DataLoader(*arguments, **options)

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
@pytest.mark.parametrize(
    "kind", [OwnIteration, Holder, lambda *a, **k: web_loader(*a, **k).map(abs)]
)
def test_persistent_workers_inside_another_loader(kind, wrap):
    assert_resumes(lambda: kind(WithItsFirstSample(), shuffle=True, **WORKERS["persistent"]), wrap)


def test_a_batch_that_is_loaded_twice_keeps_no_buffer():
    class Large(ForEachShard):
        def __getitem__(self, index):
            return super().__getitem__(index).repeat(10_000)

    def build():
        options = {"num_workers": 1, "prefetch_factor": 1, "persistent_workers": True}
        return PrefetchLoader(DataLoader(Large(), **options), "cpu", depth=0)

    list(read(loader := build()))
    (resumed := build()).load_state_dict(loader.state_dict())
    assert list(read(resumed)) == list(read(loader))
    assert resumed.stats.paths["shared_buffers"] == "on"


def test_a_state_that_is_loaded_later_forgets_the_rngs_of_an_earlier_one():
    def build():
        return PrefetchLoader(DataLoader(ForEachShard()), "cpu")

    first = (loader := build()).state_dict()
    expected = [row[0][:2] for row in read(loader)]
    (resumed := build()).load_state_dict(loader.state_dict())
    resumed.load_state_dict(first)
    assert [row[0][:2] for row in read(resumed)][2:6] == expected[2:6]  # others are made


def test_a_worker_searches_again_only_when_an_object_has_appeared(monkeypatch):
    rngs, searches = dataset_rngs.DatasetRngs(DataLoader(dataset := ForEachShard())), []
    search = dataset_rngs.RngSearch
    monkeypatch.setattr(dataset_rngs, "RngSearch", lambda at: searches.append(1) or search(at))
    dataset.cache = dict.fromkeys(range(999))
    for index in range(4):
        dataset.draw(index)
        dataset.last, dataset.cache[-index] = np.ones(1) if index else None, [index]
        assert len(rngs.get(is_quick=True)[0]) == 2 + index // 2
    assert len(searches) == 2


def test_a_flag_follows_a_number_that_gets_its_old_address():
    rngs = dataset_rngs.DatasetRngs(DataLoader(dataset := Eager()))
    for number in range(1000, 1005):
        dataset.shard = None
        dataset.shard = number + 0
        assert number in rngs.get(is_quick=True)[1].values()


def test_a_cache_that_has_grown_is_no_longer_watched():
    rngs = dataset_rngs.DatasetRngs(DataLoader(dataset := Eager()))
    dataset.cache = {}
    for index in range(999):
        rngs.get(is_quick=True)
        dataset.cache[index] = str(index)
    assert not rngs.watch.has_changed()


class Many(Eager):
    def __init__(self, count, is_late):
        super().__init__()
        self.count, self.many = count, None if is_late else list(map(random.Random, range(count)))

    def draw(self, index):
        self.many = self.many or list(map(random.Random, range(self.count)))
        return self.many[-1].random()


@pytest.mark.parametrize(("count", "is_late"), [(299, False), (24, True)])
def test_many_rngs(count, is_late):
    assert_resumes(lambda: DataLoader(Many(count, is_late), num_workers=1))


@pytest.mark.parametrize(("count", "is_late", "workers"), [(5000, 0, 0), (300, 0, 1), (50, 1, 1)])
def test_a_state_without_room_for_all_rngs_is_refused(count, is_late, workers):
    def build():
        return PrefetchLoader(DataLoader(Many(count, is_late), num_workers=workers), "cpu")

    next(batches := iter(loader := build()))
    state, rest, resumed = loader.state_dict(), list(read(batches)), build()
    for _ in range(2):  # the second time, as saved before its epoch has gone on
        with pytest.raises(ValueError, match=r"more RNGs.*strict=False"):
            resumed.load_state_dict(state)
        with pytest.warns(UserWarning, match="more RNGs"):
            resumed.load_state_dict(state, strict=False)
        state = resumed.state_dict()
    assert [row[0][2:] for row in read(resumed)] == [row[0][2:] for row in rest]
