"""Persistent workers go on from the DataLoader to a wrapper, and from one wrapper to the next."""

import copy
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from torchvision.transforms import v2

from prefetch import PrefetchLoader, enable, optimize
from prefetch.resume import format
from prefetch.source import handover
from prefetch.source.feeds import WorkerFeed
from prefetch.vision.context import active
from tests.engine.support import assert_as_plain
from tests.source.test_copying import stateful
from tests.support import eventually
from tests.vision.datasets import Pictures, picture
from tests.vision.test_loaders import web_loader

RNG = np.random.default_rng(0)


def helper():
    return RNG.random()


class Step:
    def __init__(self):
        self.draw = random.Random(0).random

    def __call__(self, values):
        return [*values, self.draw()]


class Drawing(Dataset):
    """Draws from each kind of RNG that a worker has."""

    def __init__(self):
        self.transform, self.rng = v2.Compose([Step()]), np.random.RandomState(0)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        shared = torch.rand(1).item(), random.gauss(0, 1), np.random.randn()
        own = helper(), self.rng.randn(), get_worker_info().seed % 1000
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
    "torchdata's stream": lambda: persistent(Stream(), stateful(), num_workers=1),
    "webdataset": lambda: persistent(Stream(), web_loader, num_workers=1).map(torch.neg),
}


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_look_at_the_loader_and_then_a_new_wrapper_for_each_epoch(make, wrap):
    def program(wrap):
        seen = read(source := make(), 1)
        return seen + [read(wrap(source), limit) for limit in (None, 2, None)], torch.rand(1).item()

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


class Lazy(Dataset):
    """Sets itself up with its first sample, and then counts."""

    rng = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.rng is None:
            self.rng, self.counter = random.Random(get_worker_info().seed), itertools.count()
        return torch.tensor([os.getpid(), next(self.counter), self.rng.randrange(50)])


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
def test_a_new_wrapper_has_the_very_workers_of_the_last(wrap, device):
    source, seen = persistent(Lazy(), num_workers=1), []
    for _ in range(3):
        batches = iter(wrap(source, device, transform=lambda batch: batch))  # the last is alive
        seen += [row for (row,) in read(batches)]
    assert [row[:2] for row in seen] == [[seen[0][0], count] for count in range(12)]


def first_process(loader):
    return read(loader, 1)[0][0][0]


OTHER_SETTINGS = {"depth": 3}, {"shared_buffers": False}, {"channels_last": True}, {"threads": 1}


@pytest.mark.parametrize("options", OTHER_SETTINGS, ids=str)
def test_the_same_workers_serve_the_loader_and_wrappers_with_other_settings(options, device):
    def collate(rows):  # which has no pickle
        return rows[0], torch.ones(1, 3, 8, 8)

    source = persistent(Lazy(), num_workers=1, collate_fn=collate)
    first, second = optimize(source, "cpu"), optimize(source, device, **options)
    seen = [row.tolist() for each in (source, first, second, source, first) for row, _ in each]
    assert [row[:2] for row in seen] == [[seen[0][0], count] for count in range(20)]


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_the_loader_and_its_wrappers_take_turns(make):
    def program(wrap):
        loader = wrap(source := make())
        other = source if loader is source else PrefetchLoader(source, "cpu", depth=1)
        turns = (loader, 1), (source, 2), (other, None), (loader, 2), (other, 1), (source, None)
        return [read(*turn) for turn in turns], torch.rand(1).item()

    assert_as_plain(program, wrap=optimize)


def pictures(**options):
    steps = v2.RandomResizedCrop(32), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    return persistent(
        Pictures(v2.Compose(steps), length=12),
        batch_size=2,
        **options,
    )


def images(loader, limit=None):
    return [batch[0].tolist() for batch in itertools.islice(loader, limit)]


@pytest.mark.parametrize("pin_memory", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_workers_that_were_running_get_every_fast_path_and_lose_them_again(pin_memory, device):
    def program(wrap):
        seen = images(source := pictures(pin_memory=pin_memory), 1)
        seen += images(loader := wrap(source), 3)
        if loader is not source:
            paths = loader.stats.paths
            assert {paths[name][:2] for name in ("normalization", "shared_buffers")} == {"on"}
            assert not [t for t in threading.enumerate() if "pin_memory" in t.name]
        return seen + images(source) + images(loader)

    assert_as_plain(program, device, optimize)


def test_workers_that_go_back_to_the_loader_have_no_patch_or_thread_left(tmp_path):
    def collate(samples):
        threads = [thread for thread in threading.enumerate() if "prefetch" in thread.name]
        return (
            default_collate(samples),
            hasattr(Image.open, "__wrapped__"),
            bool(threads),
            bool(active.session),
        )

    source = pictures(collate_fn=collate, num_workers=1)
    picture(0, side=512).save(path := tmp_path / "photo.jpg")
    source.dataset.read = lambda index: Image.open(path).convert("RGB")
    assert list(optimize(source, "cpu", threads=2))[-1][1:] == (True,) * 3
    assert list(source)[-1][1:] == (False,) * 3


@pytest.mark.parametrize("name", ["indexed", "torchdata"])
@pytest.mark.parametrize("has_device", [False, True])
def test_workers_that_started_under_enable(has_device, name, device):
    def program(wrap):
        is_plain = wrap(source := pictures(kind=type(SOURCES[name]()))) is source
        with nullcontext() if is_plain else enable(device=device if has_device else None) as scope:
            seen = images(batches := iter(source), 1) + images(wrap(source), 2)
            assert batches is not None and (is_plain or scope.summaries[0].batches == 1)
        return seen + images(source)

    assert_as_plain(program, device, optimize)


def test_running_workers_see_no_later_change_as_without_us():
    def program(wrap):
        seen = read(source := persistent([1, 2, 3]), 1)
        source.dataset[0], source.collate_fn, source.num_workers = 9, len, 1
        return seen + read(wrap(source))

    assert_as_plain(program)


def test_the_loaders_own_iterator_cannot_go_on_after_a_wrappers():
    next(batches := iter(source := persistent()))
    read(PrefetchLoader(source, "cpu"), 1)
    with pytest.raises(RuntimeError, match="its own DataLoader"):
        list(batches)


@pytest.mark.parametrize("other", [lambda source: source, lambda source: optimize(source, "cpu")])
def test_a_wrappers_iterator_cannot_go_on_after_anothers(other):
    next(batches := iter(PrefetchLoader(source := persistent(), "cpu")))
    assert len(read(other(source))) == 9
    with pytest.raises(RuntimeError, match="a newer one has restarted"):
        next(batches)


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (1, 2), (2, 1)], ids=str)
def test_two_that_are_read_side_by_side_have_workers_of_their_own(order):
    def seeded(loader):
        torch.manual_seed(0)
        return iter(loader)

    source = persistent(shuffle=False)
    loaders = source, optimize(source, "cpu"), PrefetchLoader(source, "cpu")
    twin = persistent(shuffle=False)
    for _ in range(3):
        pairs = zip(*(seeded(loaders[number]) for number in order), seeded(twin), strict=True)
        assert [len({str(batch.tolist()) for batch in pair}) for pair in pairs] == [1] * 9


def test_an_iterator_that_was_dropped_unread_has_started_the_workers():
    def program(wrap):
        iter(source := persistent())
        return read(wrap(source))

    assert_as_plain(program)


@pytest.mark.parametrize("background", [None, False])
def test_saving_an_idle_wrapper_leaves_anothers_epoch_whole(background):
    source = persistent()
    read(idle := PrefetchLoader(source, "cpu", background=background))
    reading = PrefetchLoader(source, "cpu", background=background)
    assert len([idle.state_dict() for _ in reading]) == 9


@pytest.mark.parametrize("other", [lambda source: source, lambda s: PrefetchLoader(s, "cpu")])
def test_a_state_after_a_break_holds_what_others_have_drawn_since(other):
    read(loader := PrefetchLoader(source := persistent(), "cpu"), 2)
    read(other(source))
    state = loader.state_dict()
    loader.set_epoch(1)
    rest = read(loader)
    (resumed := PrefetchLoader(persistent(), "cpu")).load_state_dict(state)
    resumed.set_epoch(1)
    with pytest.warns(UserWarning, match="another epoch"):
        assert read(resumed) == rest
    resumed.load_state_dict(state)
    assert len(read(resumed)) == 7 and all(format.decode(state, 0).worker_rngs)


@pytest.mark.parametrize("saves", [False, True])
def test_workers_are_not_moved_or_drained_under_a_read(saves, monkeypatch):
    def slow(samples):
        if samples == [1] and not done.is_set():
            time.sleep(1.5)  # longer than a dropped iterator waits
            done.set()
        return torch.tensor(samples)

    done = multiprocessing.Event()
    read(loader := PrefetchLoader(source := persistent(range(3), collate_fn=slow), "cpu"), 1)
    if saves:
        drain, ended = WorkerFeed.drain, []
        monkeypatch.setattr(WorkerFeed, "drain", lambda f: ended.append(done.is_set()) or drain(f))
        loader.set_epoch(1)
        loader.state_dict()
        assert ended == [True]
    assert read(source) == read(loader) == [[0], [1], [2]]


def test_workers_outlive_an_error_of_their_init_function():
    def program(wrap):
        loader = wrap(persistent([1], num_workers=1, worker_init_fn=lambda worker: 1 / worker))
        with pytest.raises(ZeroDivisionError):
            read(loader)
        return read(loader)

    assert_as_plain(program)


@pytest.mark.gpu
def test_stopping_the_pinning_thread_leaves_nothing_in_the_queue():
    for _ in range(20):
        read(source := persistent(np.ones((6, 1 << 16)), collate_fn=np.stack, pin_memory=True), 1)
        assert len(list(PrefetchLoader(source, "cpu"))) == 6


@pytest.mark.parametrize("other", [lambda source: source, lambda s: PrefetchLoader(s, "cpu")])
def test_a_look_between_loading_a_state_and_its_epoch_changes_nothing(other):
    read(PrefetchLoader(source := persistent(), "cpu"), 1)
    resumed = PrefetchLoader(source, "cpu")  # which shares the workers of the other wrappers
    next(batches := iter(loader := PrefetchLoader(persistent(), "cpu")))
    state, rest = loader.state_dict(), read(batches)
    resumed.load_state_dict(state)
    read(other(source), 1)
    assert read(resumed) == rest


def test_closing_a_wrapper_leaves_the_workers_of_a_newer_one():
    read(older := PrefetchLoader(source := persistent(Lazy(), num_workers=1), "cpu"))
    process = first_process(optimize(source, "cpu"))
    older.close()
    assert first_process(optimize(source, "cpu")) == process


def test_an_epoch_that_torchdata_has_begun_for_its_state_is_the_one_that_runs():
    def program(wrap):
        (source := persistent(range(9), stateful(), shuffle=True)).state_dict()
        return read(wrap(source))

    assert_as_plain(program, wrap=optimize)


def test_an_unread_iterator_of_the_last_wrapper_starts_anew():
    read(first := PrefetchLoader(source := persistent(), "cpu"))
    unread = iter(first)
    assert len(read(PrefetchLoader(source, "cpu"))) == len(read(unread)) == 9


def test_a_new_wrapper_ends_the_epoch_of_the_last():
    next(batches := iter(PrefetchLoader(source := persistent(), "cpu")))
    assert len(read(PrefetchLoader(source, "cpu"))) == 9
    with pytest.raises(RuntimeError, match="a newer one has restarted"):
        next(batches)


def test_taking_over_runs_no_init_function_again():
    def add_rngs(_):
        get_worker_info().dataset.many = [random.Random(seed) for seed in range(50)]
        random.seed(0)

    def program(wrap):
        read(source := persistent(worker_init_fn=add_rngs), 1)
        return read(wrap(source))

    assert_as_plain(program)


def shut_down(loader):
    loader._iterator._shutdown_workers()
    loader._iterator = None


@pytest.mark.parametrize("on_wrapper", [False, True])
def test_a_reset_starts_workers_with_a_new_seed(on_wrapper):
    def program(wrap):
        before = set(multiprocessing.active_children())
        seen = read(loader := wrap(source := persistent()))
        shut_down(loader if on_wrapper else source)  # as Lightning and scripts do
        assert set(multiprocessing.active_children()) <= before
        return seen + read(wrap(source))

    assert_as_plain(program)


@pytest.mark.parametrize("name", ["stream", "webdataset"])
def test_after_close_there_are_no_workers_and_a_seed_repeats_the_run(name):
    def run():
        torch.manual_seed(0)
        with optimize(source, "cpu") as loader:
            seen = read(loader)
        assert set(multiprocessing.active_children()) <= before
        return seen

    before, source = set(multiprocessing.active_children()), SOURCES[name]()
    assert run() == run()


def timms_loader():
    create = pytest.importorskip("timm.data").create_loader
    return create(Pictures(None, length=4), 8, 2, num_workers=1, device=torch.device("cpu"))


def resumed(source):
    read(loader := optimize(source, "cpu"), 1)
    loader.load_state_dict(loader.state_dict())
    return loader


@pytest.mark.parametrize("name", [*SOURCES, "timm", "resumed"])
def test_the_workers_go_with_the_dataloader_without_a_collection(name):
    before = set(multiprocessing.active_children())
    source = (SOURCES | {"timm": timms_loader, "resumed": persistent})[name]()
    gc.disable()
    try:
        assert list(resumed(source) if name == "resumed" else optimize(source, "cpu"))
        assert set(multiprocessing.active_children()) - before
        del source
        assert eventually(lambda: set(multiprocessing.active_children()) <= before)
    finally:
        gc.enable()


def test_the_dataloader_still_iterates_and_copies():
    expected = read(PrefetchLoader(source := persistent([1, 2, 3]), "cpu"))
    for same in (pickle.loads(pickle.dumps(source)), copy.deepcopy(source), source):
        assert read(same) == expected


def test_a_copy_of_the_dataloader_with_another_dataset_gets_its_own_workers():
    read(PrefetchLoader(source := persistent([1, 2]), "cpu"))
    vars(other := copy.copy(source))["dataset"] = [3, 4]
    assert read(PrefetchLoader(other, "cpu")) == [[3], [4]]


def test_a_state_from_before_the_first_epoch_starts_cold():
    state = PrefetchLoader(persistent(), "cpu").state_dict()
    read(source := persistent(), 1)
    (loader := PrefetchLoader(source, "cpu")).load_state_dict(state)
    next(batches := iter(loader))
    state, rest = loader.state_dict(), read(batches)
    (loader := PrefetchLoader(persistent(), "cpu")).load_state_dict(state)
    assert read(loader) == rest


@pytest.mark.parametrize("kind", [DataLoader, lambda *a, **k: web_loader(*a, **k).map(abs)])
def test_taking_over_reads_nothing_from_a_stream(kind):
    class Counter(IterableDataset):
        count = multiprocessing.Value("i")

        def __iter__(self):
            for _ in range(3):
                self.count.value += 1
                yield torch.tensor(self.count.value)

    source = persistent(Counter(), kind, num_workers=1)
    assert read(source) + read(optimize(source, "cpu")) == [[n] for n in range(1, 7)]


def test_a_forked_child_leaves_its_parents_workers_alone():
    def in_child():
        assert len(read(PrefetchLoader(source, "cpu"))) == 9

    source = persistent()
    for loader in (source, PrefetchLoader(source, "cpu")):
        read(loader, 1)
        (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
        child.join()
        assert child.exitcode == 0 and len(read(loader)) == 9


def test_an_interrupt_of_the_asking_leaves_the_workers_alive(monkeypatch):
    def wait_for_the_interrupt(samples):
        if samples != [0]:
            interrupted.wait()
        return torch.tensor(samples)

    interrupted = multiprocessing.Event()
    read(source := persistent(range(3), num_workers=1, collate_fn=wait_for_the_interrupt), 1)
    monkeypatch.setattr(handover, "time", Mock(sleep=Mock(side_effect=KeyboardInterrupt)))
    with pytest.raises(KeyboardInterrupt):
        PrefetchLoader(source, "cpu").state_dict()
    interrupted.set()
    assert read(source) == [[0], [1], [2]]


def test_dead_workers_are_not_waited_for():
    def handle(_):  # as a background job ignores it
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = set(multiprocessing.active_children())
    read(source := persistent(num_workers=1, worker_init_fn=handle))
    (worker,) = set(multiprocessing.active_children()) - before
    os.kill(worker.pid, signal.SIGINT)
    assert PrefetchLoader(source, "cpu").state_dict()  # while it is ending
    worker.join()
    assert len(read(PrefetchLoader(source, "cpu"))) == 9
