"""Reading ahead is invisible: the loop gets the samples and draws that it gets without us."""

import gc
import itertools
import multiprocessing
import os
import random
import runpy
import subprocess
import time
import weakref
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler
from torchvision.transforms import v2

from prefetch import PrefetchLoader, optimize
from tests.engine.support import assert_as_plain
from tests.resume import zoo
from tests.support import eventually
from tests.vision.datasets import Pictures

DRAWS = {"torch": lambda: torch.rand(1).item(), "python": random.random, "numpy": np.random.randn}


class Drawing(Dataset):
    def __init__(self, draw, length=12):
        self.draw, self.length = draw, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index, self.draw()])


class DrawingStream(IterableDataset):
    """Its first worker ends early."""

    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for index in range(2 if worker and not worker.id else 12):
            yield torch.tensor([index, self.draw()])


def with_breaks(loader, counts):
    seen = []
    for count in counts:
        for batch in itertools.islice(loader, count):
            time.sleep(0.005)  # so that a thread is ahead
            seen.append(batch.tolist())
    return seen


@pytest.mark.parametrize("workers", [(1, 1), (2, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("kind", [Drawing, DrawingStream])
def test_a_break_leaves_persistent_workers_as_it_does_without_us(kind, workers, device):
    def program(wrap):
        options = dict(zip(["num_workers", "prefetch_factor"], workers, strict=True))
        dataset = kind(np.random.default_rng(0).random)
        return with_breaks(wrap(DataLoader(dataset, persistent_workers=True, **options)), counts)

    # A stream's own count of tasks depends on timing once a worker has ended.
    counts = [2, None, 1, 3] if kind is Drawing else [None, None]
    assert_as_plain(program, device, depth=3)


@pytest.mark.parametrize("background", [None, False])
def test_a_break_in_a_stream_or_a_subclass_with_persistent_workers(background, device):
    class Own(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    def program(wrap):
        options = {"num_workers": 1, "persistent_workers": True}
        stream = DataLoader(
            torch.utils.data.ChainDataset([DrawingStream(random.random)] * 9), **options
        )
        loaders = stream, Own(Drawing(random.random), **options)
        return [with_breaks(wrap(loader), [2, 2]) for loader in loaders]

    assert_as_plain(program, device, background=background)


@pytest.mark.parametrize("background", [None, False])
def test_with_workers_a_sampler_runs_at_the_plain_moments(background, device):
    class AsItGoes(zoo.Sized):
        def __iter__(self):
            return (random.randrange(self.limit) for _ in range(12))

    def program(wrap):
        loader, seen = wrap(DataLoader(range(99), sampler=AsItGoes(), num_workers=1)), []
        for count in (3, 12):
            loader.sampler.limit = 99
            for batch in itertools.islice(loader, count):
                time.sleep(0.005)
                loader.sampler.limit -= 5
                seen += [batch.item(), random.random()]
        return seen

    assert_as_plain(program, device, background=background)


@pytest.mark.parametrize("in_order", [True, False])
def test_no_batch_is_lost_when_some_workers_end_early(in_order):
    source = DataLoader(DrawingStream(float), num_workers=2, prefetch_factor=1, in_order=in_order)
    batches = with_breaks(PrefetchLoader(source, "cpu", depth=5), [None])
    assert sorted(batches) == sorted(with_breaks(source, [None]))


def test_a_samplers_error_comes_where_it_does_without_us(device):
    class Failing(zoo.Sized):
        def __iter__(self):
            return (6 // (5 - index) for index in range(12))

    def program(wrap):
        batches, seen = iter(wrap(DataLoader(range(9), sampler=Failing(), num_workers=1))), []
        with pytest.raises(ZeroDivisionError):
            for batch in batches:
                seen.append(batch.item())
        return seen, [batch.item() for batch in batches]

    assert_as_plain(program, device)


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("kind", [Drawing, DrawingStream])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_dataset_and_a_loop_that_share_an_rng(draw, kind, first_step, device):
    def program(wrap):
        loader, seen = wrap(DataLoader(kind(draw), 2, shuffle=kind is Drawing)), []
        seen.append(with_breaks(loader, [3]))
        for _ in range(2):
            for step, batch in enumerate(loader):
                seen += [batch.tolist(), step >= first_step and draw()]
        return seen

    for wrap in (PrefetchLoader, optimize):
        assert_as_plain(program, device, wrap)


def test_a_source_that_draws_on_the_device(accelerator):
    def program(wrap):
        source = (torch.rand(1, device=accelerator) for _ in range(4))
        return [(batch.item(), torch.rand(1, device=accelerator).item()) for batch in wrap(source)]

    assert_as_plain(program, accelerator)


@pytest.mark.parametrize(
    ("in_dataset", "in_loop"),
    [(DRAWS["torch"], random.random), (float, DRAWS["torch"]), (DRAWS["numpy"], float)],
)
def test_reading_ahead_goes_on_where_they_share_none(in_dataset, in_loop, accelerator, issued):
    counts, source = [], DataLoader(Drawing(in_dataset, 6), shuffle=True)
    for _ in PrefetchLoader(source, accelerator):
        in_loop()
        counts.append(len(issued))
    assert counts[1:] == [3, 4, 5, 6, 6]


def test_the_usual_image_pipeline_is_read_ahead(accelerator, issued):
    steps = v2.RandomResizedCrop(8), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    source = DataLoader(Pictures(v2.Compose(steps), length=6))
    assert [len(issued) for _ in optimize(source, accelerator, threads=1)][2:] == [4, 5, 6, 6]


def test_an_rng_that_the_datasets_code_names_is_taken_back_too(accelerator):
    def program(wrap):
        rng = np.random.default_rng(0)
        loader = wrap(DataLoader(Drawing(lambda: rng.random())))
        seen = with_breaks(loader, [3, 3])
        return seen + [(batch.tolist(), n > 3 and rng.random()) for n, batch in enumerate(loader)]

    assert_as_plain(program, accelerator)


GAIN, CONFIG = 1, ModuleType("config")


def scaled(value, *, bias=0):
    return GAIN * value + CONFIG.shift + bias + scaled.extra + int(os.environ["PREFETCH_TEST"])


@dataclass(slots=True)
class Slotted:
    value: int = 0


class Editable(Dataset):
    power = 1

    def __init__(self, step):
        self.offset, self.steps, self.options = 0, [step], SimpleNamespace(sizes={"side": 0})
        self.labels, self.array, self.tensor = [0] * 1000, np.zeros((1000, 2)), torch.zeros(1000)
        self.slotted = Slotted()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.labels[index] + self.array[index, 1] + self.tensor[index].item()
        value = index + self.offset + self.options.sizes["side"] + rows + random.random()
        return [step(scaled(value**self.power) + self.slotted.value) for step in self.steps]


EDITS = {
    "attribute": lambda data, n: setattr(data, "offset", n),
    "nested": lambda data, n: data.options.sizes.update(side=n),
    "steps": lambda data, n: data.steps.append(abs),
    "list": lambda data, n: data.labels.__setitem__(slice(None), [n] * 1000),
    "array": lambda data, n: data.array.fill(n),
    "tensor": lambda data, n: data.tensor[n].add_(1),
    "one label": lambda data, n: data.labels.__setitem__(n, n),
    "one value": lambda data, n: data.array[n].fill(n),
    "column": lambda data, n: data.array[:, 1].fill(n),
    "tensor's memory": lambda data, n: data.tensor.numpy().fill(n),
    "slot": lambda data, n: setattr(data.slotted, "value", n),
    "module": lambda data, n: setattr(CONFIG, "shift", n),
    "class": lambda data, n: setattr(Editable, "power", n),
    "global": lambda data, n: globals().update(GAIN=n),
    "keyword default": lambda data, n: scaled.__kwdefaults__.update(bias=n),
    "function's attribute": lambda data, n: setattr(scaled, "extra", n),
    "environment": lambda data, n: os.environ.update(PREFETCH_TEST=str(n)),
    "closure": lambda data, n: setattr(data.steps[0].__closure__[0], "cell_contents", n),
}


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_next_batch_shows_what_the_step_wrote_to_the_dataset(
    edit, wrap, accelerator, monkeypatch
):
    def program(wrap):
        monkeypatch.setenv("PREFETCH_TEST", "0")
        scaled.extra = scaled.__kwdefaults__["bias"] = 0
        globals()["GAIN"] = Editable.power = CONFIG.shift = shift = 1
        dataset, seen = Editable(lambda value: value + shift), []
        for number, batch in enumerate(wrap(DataLoader(dataset)), 1):
            seen.append([part.item() for part in batch])
            if number in (3, 5):
                edit(dataset, number)
        return seen

    assert_as_plain(program, accelerator, wrap)


@pytest.mark.parametrize(("place", "name"), [("site-packages", "project"), ("src", "code")])
def test_a_projects_globals_are_watched_whatever_its_place_and_name(
    place, name, tmp_path, accelerator
):
    (folder := tmp_path / place).mkdir()
    (folder / "project.py").write_text("GAIN = 1\ndef draw(): return GAIN")

    def program(wrap):
        draw, seen = runpy.run_path(str(folder / "project.py"), run_name=name)["draw"], []
        for number, batch in enumerate(wrap(DataLoader(Drawing(draw)))):
            seen.append(batch.tolist())
            draw.__globals__["GAIN"] = number // 5
        return seen

    assert_as_plain(program, accelerator)


@pytest.fixture
def disk(tmp_path):
    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", tmp_path], text=True)
    if kind.strip() == "tmpfs":
        pytest.skip("the temporary folder is not on a disk")
    return tmp_path


class Files(Dataset):
    def __init__(self, folder):
        self.paths = [folder / f"{index}.pt" for index in range(6)]
        for path in self.paths:
            torch.save(torch.tensor(0), path)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.load(self.paths[index]) + random.random()


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
def test_the_next_batch_shows_the_file_that_the_step_wrote(wrap, disk, accelerator):
    def program(wrap):
        dataset, seen = Files(disk), []
        for number, batch in enumerate(wrap(DataLoader(dataset)), 1):
            seen.append(batch.item())
            if number in (3, 5):
                torch.save(torch.tensor(number), dataset.paths[number])  # in native code
        return seen

    assert_as_plain(program, accelerator, wrap)


def test_a_checkpoint_stops_reading_ahead_for_its_epoch_and_a_pipe_does_not(
    disk, accelerator, issued
):
    loader, counts = PrefetchLoader(DataLoader(Files(disk)), accelerator), []
    receiver, sender = multiprocessing.Pipe()
    with receiver, sender:
        for _ in itertools.chain(loader, loader):
            sender.send("progress")
            counts.append(len(issued))
            if len(counts) == 3:
                torch.save({}, disk / "checkpoint")
    assert counts == [1, 3, 4, 5, 6, 7, 8, 10, 11, 12, 13, 13]


def test_nothing_is_read_ahead_where_writes_cannot_be_seen(accelerator, issued, monkeypatch):
    monkeypatch.setattr("prefetch.engine.speculation.disk_writes", lambda: None)
    assert [len(issued) for _ in PrefetchLoader(DataLoader(range(4)), accelerator)] == [1, 2, 3, 4]


UNWATCHED = {
    "shared memory": lambda: multiprocessing.RawArray("i", 1),
    "objects": lambda: np.array([[], None], object),
    "many lists": lambda: [[] for _ in range(3000)],
    "a long list": lambda: [0] * 300_000,
    "a large array": lambda: np.zeros(1 << 18),
    "a large tensor": lambda: torch.zeros(1 << 19),
}


@pytest.mark.parametrize("make", UNWATCHED.values(), ids=UNWATCHED)
def test_what_cannot_be_watched_is_not_read_ahead(make, accelerator, issued):
    (dataset := Drawing(float, 6)).hidden = make()
    assert [len(issued) for _ in PrefetchLoader(DataLoader(dataset), accelerator)] == [*range(1, 7)]


def test_watching_calls_no_code_of_the_datasets(accelerator):
    class Noisy(list):
        def __getitem__(self, index):
            return torch.tensor(super().__getitem__(index)) + torch.rand(1)

    def program(wrap):
        return with_breaks(wrap(DataLoader(Noisy(range(99)), 16)), [None])

    assert_as_plain(program, accelerator)


@pytest.mark.parametrize("as_sampler", [lambda indices: indices, SubsetRandomSampler])
def test_the_loop_may_edit_a_samplers_indices(as_sampler, accelerator):
    def program(wrap):
        indices, seen = list(range(6)), []
        for batch in wrap(DataLoader(range(99), sampler=as_sampler(indices))):
            seen.append(batch.item())
            indices[:] = [index + 10 * (len(seen) == 3) for index in indices]
        return seen

    assert_as_plain(program, accelerator)


def test_a_batch_size_that_changes_too_late_is_an_error(accelerator):
    source = DataLoader(range(12))
    batches = iter(PrefetchLoader(source, accelerator))
    next(batches), next(batches)
    source.batch_sampler.batch_size = 2
    with pytest.raises(RuntimeError, match="depth=0"):
        next(batches)


class Continuing(IterableDataset):
    """Each epoch goes on where the last one stopped."""

    def __init__(self):
        self.numbers = itertools.count()

    def __iter__(self):
        return (next(self.numbers) for _ in range(9))


class IgnoringItsIndex(zoo.Sized, Dataset):
    def __init__(self):
        self.numbers = itertools.count()

    def __getitem__(self, index):
        return next(self.numbers)


class Counting(zoo.Sized, Dataset):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.count


KEEPING_A_POSITION = {
    "iterable": Continuing,
    "stream": lambda: DataLoader(Continuing()),
    "sampler": lambda: DataLoader(range(99), sampler=Continuing()),
    "iterator in a dataset": lambda: DataLoader(IgnoringItsIndex()),
    "counter in a dataset": lambda: DataLoader(Counting()),
    "generator": lambda: iter(Continuing()),
}


@pytest.mark.parametrize("make", KEEPING_A_POSITION.values(), ids=KEEPING_A_POSITION)
def test_a_break_loses_nothing_of_a_source_that_keeps_its_position(make, accelerator):
    def program(wrap):
        loader = wrap(source := make())
        return [int(n) for each in (loader, source, loader) for n in itertools.islice(each, 3)]

    assert_as_plain(program, accelerator)


def test_a_stream_that_seldom_draws_does_so_in_its_turn(accelerator):
    def program(wrap):
        source = (random.random() if number == 4 else 0 for number in range(6))
        return [(batch, random.random()) for batch in wrap(source)]

    assert_as_plain(program, accelerator)


def test_a_state_holds_no_draw_of_the_batch_read_ahead(device):
    def build():
        return PrefetchLoader(DataLoader(Drawing(DRAWS["numpy"]), 2, shuffle=True), device)

    batches = iter(loader := build())
    next(batches), next(batches), next(batches)
    state, rest = loader.state_dict(), with_breaks(batches, [None])
    (resumed := build()).load_state_dict(state)
    assert with_breaks(resumed, [None]) == rest


def refilling():
    buffer = torch.zeros(1)
    return (buffer.fill_(number) for number in itertools.count())


ONE_SHOT = {"generator": refilling, "map": lambda: map(torch.tensor, itertools.count())}


@pytest.mark.parametrize("background", [None, True])
@pytest.mark.parametrize("make", ONE_SHOT.values(), ids=ONE_SHOT)
def test_a_new_wrapper_starts_with_what_the_last_one_read_ahead(make, background, device):
    def take(loader):
        return [int(batch) for batch in itertools.islice(loader, 3) if not time.sleep(0.005)]

    source, options = make(), {"background": background}
    seen = [*take(optimize(source, device, **options)), *take(optimize(source, device, **options))]
    with PrefetchLoader(source, device, **options) as closed:
        seen += take(closed)
    gc.collect()
    first, second = (PrefetchLoader(source, device, **options) for _ in range(2))
    seen += [*take(first), *take(second), *take(first), *take(PrefetchLoader(source, "cpu"))]
    assert seen == list(range(21))


def test_a_new_wrapper_gets_the_error_that_was_read_ahead(accelerator):
    source = (1 // (1 - number) for number in range(3))
    batches = iter(PrefetchLoader(source, accelerator, background=True))
    assert next(batches) == 1 and eventually(lambda: source.gi_frame is None)
    del batches
    with pytest.raises(ZeroDivisionError):
        next(iter(PrefetchLoader(source, accelerator)))


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("wrap", [iter, lambda source: map(abs, source)], ids=["generator", "map"])
def test_what_was_read_ahead_goes_with_its_iterator(wrap, fails, device):
    batches = [torch.ones(1), None if fails else torch.ones(1)]
    source = (-batch for batch in batches)
    alive, source = weakref.ref(source), wrap(source)
    next(iter(PrefetchLoader(source, device, background=True)))
    del source
    assert eventually(lambda: gc.collect(0) is None or alive() is None)


def test_an_iterator_that_is_rewound_gives_no_old_batch(device):
    class Rewinding:
        def __iter__(self):
            return self

        def __next__(self):
            return next(self.numbers)

        def reset(self):
            self.numbers = itertools.count()

    loader = PrefetchLoader(Rewinding(), device)
    for _ in range(2):
        loader.reset()
        assert list(itertools.islice(loader, 2)) == [0, 1]


class OwnRngs(torch.utils.data.Dataset):
    """Keeps its generators in a step of its transform, as albumentations and MONAI do."""

    def __init__(self):
        rngs = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.steps = [{"rngs": rngs, "torch": torch.Generator()}]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        (step,) = self.steps
        draws = [rng.random() for rng in step["rngs"]]
        return torch.tensor([*draws, torch.rand(1, generator=step["torch"])])


def test_a_break_leaves_the_datasets_own_rngs_as_they_would_be(accelerator):
    def run(loader):
        return [batch.tolist() for _ in range(2) for batch in itertools.islice(loader, 4)]

    ours = PrefetchLoader(DataLoader(OwnRngs(), 2), accelerator)
    assert run(ours) == run(DataLoader(OwnRngs(), 2))
