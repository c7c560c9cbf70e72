"""Reading ahead is invisible: the loop gets the samples and draws that it gets without us."""

import gc
import inspect
import itertools
import multiprocessing
import os
import random
import re
import runpy
import sqlite3
import sys
import time
import weakref
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from operator import setitem
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from prefetch import PrefetchLoader, optimize
from prefetch.source import purity
from tests.engine.support import assert_as_plain
from tests.resume import zoo
from tests.support import eventually
from tests.vision.datasets import Pictures, picture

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
    return GAIN * value + CONFIG.shift + bias + scaled.extra


@dataclass(slots=True)
class Slotted:
    value: int = 0


class Editable(Dataset):
    power = 1

    def __init__(self, step):
        self.offset, self.steps = 0, [step]
        self.options = SimpleNamespace(sizes={"side": 0, "other": 1})
        self.labels, self.array, self.tensor = [0] * 1000, np.ones((1000, 2)), torch.zeros(1000)
        self.slotted = Slotted()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.labels[index] + self.array[index, 1] + self.tensor[index].item()
        sizes = self.options.sizes["side"] + len(
            repr(
                (*self.options.sizes, self.labels[index], self.tensor.ndim * "x", self.array.shape)
            )
        )
        value = index + self.offset + sizes + rows + random.random()
        return [step(scaled(value**self.power) + self.slotted.value) for step in self.steps]


EDITS = {
    "attribute": lambda data, n: setattr(data, "offset", n),
    "nested": lambda data, n: data.options.sizes.update(side=n),
    "key": lambda data, n: setitem(sizes := data.options.sizes, str(n), sizes.popitem()[1]),
    "type": lambda data, n: setitem(data.labels, slice(None), [0.0 if n == 3 else 0] * 1000),
    "one type": lambda data, n: setitem(data.labels, n, 0.0),
    "steps": lambda data, n: data.steps.append(abs),
    "list": lambda data, n: data.labels.__setitem__(slice(None), [n] * 1000),
    "array": lambda data, n: data.array.fill(n),
    "tensor": lambda data, n: data.tensor[n].add_(1),
    "shape": lambda data, n: data.tensor.unsqueeze_(1),
    "array's shape": lambda data, n: data.array.resize(500, 4, refcheck=False),
    "array's dtype": lambda data, n: setattr(data.array, "dtype", "f8" if n == 5 else "i8"),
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
    "closure": lambda data, n: setattr(data.steps[0].__closure__[0], "cell_contents", n),
}


@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_the_next_batch_shows_what_the_step_wrote_to_the_dataset(edit, wrap, accelerator):
    def program(wrap):
        scaled.extra = scaled.__kwdefaults__["bias"] = 0
        globals()["GAIN"] = Editable.power = CONFIG.shift = shift = 1
        dataset, seen = Editable(lambda value: value + shift), []
        for number, batch in enumerate(wrap(DataLoader(dataset)), 1):
            seen.append([part.item() for part in batch])
            if number in (3, 5):
                edit(dataset, number)
        return seen

    assert_as_plain(program, accelerator, wrap)


def test_the_dataset_of_those_edits_is_read_ahead(accelerator, issued):
    scaled.extra = CONFIG.shift = 0
    assert issued_by_step(DataLoader(Editable(abs)), accelerator, issued) == [1, 3, 4, 5, 6, 6]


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
def photos(tmp_path, monkeypatch):
    """Makes six files anew, which count as old at once."""

    def make(**options):
        (tmp_path / "all").mkdir(exist_ok=True)
        for index in range(6):
            picture(index).save(tmp_path / "all" / f"{index}.png")
        return ImageFolder(tmp_path, v2.ToImage(), **options)

    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    monkeypatch.setattr("prefetch.source.folder._REMOTE_SECONDS", 60)
    return make


def issued_by_step(source, device, issued):
    return [len(issued) for _ in PrefetchLoader(source, device)]


def test_a_shuffled_folder_may_grow(photos, accelerator):
    def program(wrap):
        dataset, sizes = Subset(photos(), [*range(6)] * 2), []
        for _, labels in wrap(DataLoader(dataset, 2, shuffle=True)):
            sizes.append(len(labels))
            dataset.indices.append(0)
        return sizes

    assert_as_plain(program, accelerator)


FOLDERS = {
    "whole": lambda photos: DataLoader(photos()),
    "subset": lambda photos: DataLoader(Subset(Subset(photos(), [*range(6)][::-1]), range(6))),
    "unbatched": lambda photos: DataLoader(photos(loader=decode_image), None),
}


@pytest.mark.parametrize("wrap", [PrefetchLoader, partial(optimize, threads=1, cache=True)])
@pytest.mark.parametrize("make", FOLDERS.values(), ids=FOLDERS)
def test_a_folder_of_images_is_read_ahead_whatever_else_the_step_writes(
    make, wrap, photos, tmp_path, accelerator, issued
):
    seen = []
    for _ in wrap(make(photos), accelerator):
        seen.append(len(issued))
        torch.save({}, tmp_path / "checkpoint")
    assert seen == [1, 3, 4, 5, 6, 6]


def replace_by_rename(path):
    picture(9).save(new := path.with_suffix(".new"), "PNG")
    return partial(new.rename, path)


CHANGES = {
    "write": lambda path: partial(picture(9, side=20).save, path),
    "rename": replace_by_rename,
    "removal": lambda path: path.unlink,
    "another process": lambda path: partial(os.system, f"cp {path.with_name('0.png')} {path}"),
}


@pytest.mark.parametrize("wrap", [PrefetchLoader, partial(optimize, cache=True)])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", FOLDERS.values(), ids=FOLDERS)
def test_the_next_batch_shows_what_became_of_its_file(
    make, change, wrap, photos, tmp_path, accelerator
):
    def program(wrap):
        batches = iter(wrap(make(photos)))
        act = change(tmp_path / "all" / ("1.png" if make is FOLDERS["subset"] else "4.png"))
        time.sleep(0.02)  # for the file system's clock
        seen = [next(batches)[0].tolist() for _ in range(4)]
        act()
        with suppress(FileNotFoundError, RuntimeError):
            seen.append(next(batches)[0].tolist())
        return [*seen, next(batches)[0].tolist()]

    assert_as_plain(program, accelerator, wrap)


@pytest.mark.parametrize("setting", ["file_versions.SETTLED_NS", "source.folder._REMOTE_SECONDS"])
def test_new_or_remote_files_stop_reading_ahead_for_an_epoch(
    setting, photos, accelerator, issued, monkeypatch
):
    loader = PrefetchLoader(DataLoader(photos()), accelerator)
    with monkeypatch.context() as patch:
        patch.setattr(f"prefetch.{setting}", 10**12 if "SETTLED" in setting else 0)
        assert [len(issued) for _ in loader] == [1, 3, 4, 5, 6, 7]  # the third is loaded twice
    assert [len(issued) - 7 for _ in loader] == [1, 3, 4, 5, 6, 6]


def test_a_folder_shows_what_the_step_did_to_it(photos, accelerator):
    def program(wrap):
        seen, subset = [], Subset(folder := photos(), list(range(6)))
        edits = [
            lambda: setattr(folder, "transform", v2.Compose([v2.ToImage(), v2.CenterCrop(4)])),
            lambda: folder.transform.transforms.append(v2.CenterCrop(2)),
            lambda: setattr(folder, "target_transform", bool),
            lambda: setattr(folder, "target_transform", None),
            lambda: setitem(folder.samples, 3, (folder.samples[3][0], 0.0)),
            folder.samples.reverse,
            subset.indices.reverse,
        ]
        for edit in edits:
            for number, (image, label) in enumerate(wrap(DataLoader(subset))):
                seen += [image.tolist(), label.dtype, number == 2 and edit()]
        return seen

    assert_as_plain(program, accelerator)


def test_a_folder_of_any_length_is_read_ahead(photos, accelerator, issued):
    (folder := photos()).samples *= 50_000
    source = DataLoader(Subset(folder, list(range(6))))
    assert issued_by_step(source, accelerator, issued) == [1, 3, 4, 5, 6, 6]


def test_a_folder_shows_what_the_step_did_inside_a_label(photos, accelerator):
    def program(wrap):
        folder = photos()
        folder.samples[:] = [(path, [0]) for path, _ in folder.samples]
        seen, label = [], folder.samples[3][1]
        for number, (_, labels) in enumerate(wrap(DataLoader(folder))):
            seen.append(labels[0].item())
            label[0] = number
        return seen

    assert_as_plain(program, accelerator)


def test_an_index_beyond_a_folder_fails_in_its_turn(photos, accelerator):
    batches = iter(PrefetchLoader(DataLoader(Subset(photos(), [0, 1, 2, 9, 3])), accelerator))
    assert len(list(itertools.islice(batches, 3))) == 3
    with pytest.raises(IndexError):
        next(batches)


def imports():
    import shelve

    return shelve


class ArrayThatReads(np.ndarray):
    def __call__(self):
        return os.path.exists("flag")


class Mode(Enum):
    ONE = 1

    def __call__(self):
        return os.path.exists("flag")


class StaticCall:
    __call__ = staticmethod(lambda: os.path.exists("flag"))


def counts_seldom():
    count = 0

    def step(image):
        nonlocal count
        count = count + 1 if image is None else count

    return step


def stores(image, seen={}):  # noqa: B006
    seen[0] = image


def scales_in_place(image):
    image *= 2


IMPURE = {
    "a counter": lambda _: counts_seldom(),
    "a store": lambda _: stores,
    "an operator in place": lambda _: scales_in_place,
    "a method in place": lambda _: lambda image: image.mul_(2),
    "an RNG's children": lambda _: lambda rng: rng.spawn(1),
    "a list that grows": lambda _: lambda seen: seen.append(1),
    "a cached function": lambda _: cache(lambda: os.path.exists("flag")),
    "an operator of torch's": lambda _: torch.ops.image.read_file,
    "open": lambda _: lambda: open("notes").read(),  # noqa: SIM115
    "open itself": lambda _: open,
    "torch.load": lambda _: lambda: torch.load("labels"),
    "torch.load itself": lambda _: torch.load,
    "np.fromfile itself": lambda _: np.fromfile,
    "Image.open": lambda _: partial(Image.open, "mask"),
    "torchvision.io": lambda _: decode_image,
    "a reader deep in a library": lambda _: lambda: np.lib.npyio.NpzFile("labels"),
    "a font": lambda _: lambda image: torchvision.utils.draw_bounding_boxes(image, font="a"),
    "a library in an attribute": lambda _: SimpleNamespace(xp=np, go=lambda o: o.xp.loadtxt("a")),
    "a file's presence": lambda _: lambda: os.path.exists("flag"),
    "a path": lambda _: Path("flag"),
    "the environment": lambda _: os.environ,
    "a database": lambda _: sqlite3.connect(":memory:"),
    "a mapped file": lambda photos: np.memmap(photos().samples[0][0], mode="r"),
    "an import": lambda _: imports,
    "an array's method": lambda _: np.zeros(1).view(ArrayThatReads),
    "an enum's method": lambda _: Mode.ONE,
    "a static method": lambda _: StaticCall(),
    "another library's compiled function": lambda _: (
        pytest.importorskip("pandas")._libs.lib.is_bool
    ),
    "another library": lambda _: pytest.approx,
    "a folder, as for mixup": lambda photos: photos(),
}


@pytest.mark.parametrize("make", IMPURE.values(), ids=IMPURE)
def test_impure_code_is_not_read_ahead(make, photos, accelerator, issued):
    (folder := photos()).transform.part = make(photos)
    assert issued_by_step(DataLoader(folder), accelerator, issued) == [*range(1, 7)]


def test_a_folder_with_code_of_the_programs_is_not_read_ahead(photos, accelerator, issued):
    class Own(ImageFolder):
        pass

    with_reader, subclass = photos(loader=lambda path: Image.open(path)), photos()
    subclass.__class__ = Own
    for first, folder in ((1, with_reader), (7, subclass)):
        assert issued_by_step(DataLoader(folder), accelerator, issued) == [*range(first, first + 6)]


def test_compiled_code_of_the_programs_is_not_read_ahead(accelerator, issued, monkeypatch):
    (module := ModuleType("native")).__file__ = "/project/native.so"
    monkeypatch.setitem(sys.modules, "native", module)
    (dataset := Drawing(float, 6)).part = module
    assert issued_by_step(DataLoader(dataset), accelerator, issued) == [*range(1, 7)]


UNWATCHED = {
    "shared memory": lambda: multiprocessing.RawArray("i", 1),
    "an RNG's subclass": lambda: type("Own", (random.Random,), {})(),
    "a cache": lambda: cache(abs),
    "a bit generator": np.random.PCG64,
    "objects": lambda: np.array([[], None], object),
    "many lists": lambda: [[] for _ in range(3000)],
    "a long list": lambda: [0] * 12_000,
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


def test_a_librarys_writes_to_the_dataset_stop_reading_ahead(accelerator, issued):
    step = v2.Normalize([1], [2], inplace=True)
    source = DataLoader(Pictures(step, read=torch.ones(6, 1, 2, 2).__getitem__, length=6))
    assert issued_by_step(source, accelerator, issued) == [*range(1, 7)]


def holding(part, write):
    return lambda data: vars(data).update(part=part(data), write=write)


SELDOM_WRITES = {
    "inplace=": holding(id, lambda data: v2.Normalize([1], [4], inplace=True)(data.tensor)),
    "out=": holding(id, lambda data: np.subtract(data.array, 1, out=data.array)),
    "a function": holding(id, lambda data: np.copyto(data.array, data.array * 2)),
    "a flag": holding(id, lambda data: torch.nn.functional.elu(data.tensor, 1, True)),
    "a transform": holding(lambda _: v2.Normalize([1], [4], True), lambda d: d.part(d.tensor)),
    "a method": holding(lambda data: data.counts.append, lambda data: data.part(1)),
    "a default": holding(lambda d: setattr(d, "counts", defaultdict(int)), lambda d: d.counts[0]),
    "out by position": holding(id, lambda data: np.negative(data.array, data.array)),
    "a held function's": holding(lambda _: np.cumsum, lambda d: d.part(d.array, 0, None, d.array)),
    "a method's": holding(id, lambda data: data.array.clip(2, 3, data.array)),
    "a held method's": holding(lambda d: d.array.clip, lambda d: d.part(2, 3, d.array)),
    "a partial": holding(lambda d: partial(np.negative, d.array, d.array), lambda d: d.part()),
    "unpacked": holding(id, lambda data: np.negative(*[data.array] * 2)),
    "a tensor's": holding(
        lambda d: vars(d).update(array=torch.ones(3)),
        lambda d: (a := d.array.numpy()).clip(2, 3, a),
    ),
    "a generator's": holding(
        lambda _: np.random.default_rng(0), lambda d: d.part.random(3, "d", d.array)
    ),
    "nothing": holding(id, lambda data: np.subtract(data.array, 1)),
}


class SeldomWriting(Dataset):
    def __init__(self):
        self.array, self.tensor, self.counts = np.ones(3), -torch.ones(1, 2, 3), []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 3:
            self.write(self)
        return float(self.tensor.sum()) + self.array.sum() + len(self.counts)


@pytest.mark.parametrize("name", SELDOM_WRITES)
def test_a_break_comes_before_a_librarys_seldom_write(name, accelerator, issued):
    def program(wrap):
        SELDOM_WRITES[name](dataset := SeldomWriting())
        return with_breaks(wrap(DataLoader(dataset)), [3]), dataset[0]

    assert_as_plain(program, accelerator)
    assert len(issued) == 3 + (name == "nothing")


def test_the_next_batch_shows_what_the_step_drew_on_an_image(accelerator):
    def program(wrap):
        images, seen = [Image.new("L", (1, 1)) for _ in range(6)], []
        dataset = Pictures(v2.PILToTensor(), read=images.__getitem__, length=6)
        for number, (batch, _) in enumerate(wrap(DataLoader(dataset))):
            seen.append(batch.item())
            images[(number + 1) % 6].putpixel((0, 0), number // 3)
        return seen

    assert_as_plain(program, accelerator)


def test_no_function_that_counts_as_computing_takes_a_file():
    def takes_a_file(code):
        parameters = re.search(r"\w+\((.*?)\)", str(code.__doc__), re.DOTALL)
        text = parameters[1] if parameters and not inspect.isfunction(code) else ""
        with suppress(TypeError, ValueError):
            text += " ".join(inspect.signature(code).parameters)
        return re.search(r"\b(file|filename|fname|fp|f|path|url|font|root)\b", text)

    libraries = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and "._" not in name and not name.startswith("prefetch")
        if purity.is_pure_library(module)
    ]
    readers = {
        code
        for module in libraries
        for name, code in vars(module).items()
        if isinstance(code, type | FunctionType | BuiltinFunctionType | type(np.stack))
        if name[0] != "_"
        if takes_a_file(code)
    }
    assert {np.load, torch.from_file, Image.open} <= readers
    assert torchvision.utils.draw_bounding_boxes in readers
    harmless = {"print", "compile", "code", "final", "gradient", "interp", "sym_ite"}  # f, fp
    assert {code.__name__ for code in readers if purity.is_pure_library(code)} <= harmless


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
