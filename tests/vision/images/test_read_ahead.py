"""Reading ahead: which datasets it sees through, and that it changes no value."""

import io
import itertools
import os
import random
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_image, decode_jpeg, read_file, read_image

from prefetch import optimize
from prefetch.compiled.loops import KERNELS
from prefetch.compiled.registry import registry
from prefetch.vision import kernels
from prefetch.vision.cache import origin
from prefetch.vision.patches import opencv as patches
from prefetch.vision.read import ahead
from prefetch.vision.read.guessing import Guesser
from prefetch.vision.session import Session
from tests.support import assert_same
from tests.vision.images.support import encode, opencv, optimized, photo

COUNT, BATCH = 24, 12
NAMES = [f"{number * 7:04}" for number in range(COUNT)]
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.fixture(autouse=True)
def slow(monkeypatch):
    """Every read counts as slow, and every file as old."""
    monkeypatch.setattr(ahead, "SLOW_SECONDS", -1)
    monkeypatch.setattr(ahead, "_sleeps", lambda: 0)
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)


@pytest.fixture
def root(tmp_path):
    for folder, ending in (("images/a", ".jpg"), ("masks/a", "_mask.png")):
        (tmp_path / folder).mkdir(parents=True)
        for seed, name in enumerate(NAMES):
            photo(16, 16, seed).save(tmp_path / folder / f"{name}{ending}")
    return str(tmp_path)


def pixels(path):
    return np.array(Image.open(path))


class Files(Dataset):
    """`load` gets the dataset and the index. The other arguments become attributes."""

    def __init__(self, load, **attributes):
        vars(self).update(attributes, load=load)

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(self, index)


def paths_in(root):
    return [f"{root}/images/a/{name}.jpg" for name in NAMES]


def listed(root, read=pixels):
    return Files(lambda self, i: read(self.paths[i]), paths=paths_in(root))


def by_stem(root, names, pick=lambda names, i: names[i]):
    return Files(lambda self, i: pixels(f"{root}/images/a/{pick(self.names, i)}.jpg"), names=names)


def in_frame(root):
    frame = pytest.importorskip("pandas").DataFrame({"label": range(COUNT), "id": NAMES})
    return by_stem(root, frame.sample(frac=1, random_state=0), lambda f, i: f.iloc[i]["id"])


def with_masks(root):
    def read(path):
        return pixels(path), pixels(path.replace("images", "masks").replace(".jpg", "_mask.png"))

    return listed(root, read)


def hugging_face(root):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"image": paths_in(root)})
    dataset = dataset.cast_column("image", datasets.Image()).shuffle(seed=0)
    return dataset.with_transform(lambda rows: {"x": list(map(np.array, rows["image"]))})


def folder(root):
    return ImageFolder(f"{root}/images", np.array)


DATASETS = {
    "ImageFolder": folder,
    "Paths": lambda root: Files(lambda s, i: pixels(s.p[i]), p=list(map(Path, paths_in(root)))),
    "array of stems": lambda root: by_stem(root, np.array(NAMES)),
    "numbers": lambda root: by_stem(root, list(map(int, NAMES)), lambda n, i: f"{n[i]:04}"),
    "records": lambda root: by_stem(root, [{"id": n} for n in NAMES], lambda n, i: n[i]["id"]),
    "an inner object": lambda root: by_stem(root, SimpleNamespace(n=NAMES), lambda o, i: o.n[i]),
    "DataFrame": in_frame,
    "Subset": lambda root: Subset(folder(root), torch.arange(COUNT).flip(0)),
    "ConcatDataset": lambda root: ConcatDataset(
        [Subset(folder(root), range(10)), Subset(ImageFolder(f"{root}/masks", np.array), range(14))]
    ),
    "masks": with_masks,
    "datasets": hugging_face,
}


READERS = {
    "Pillow": pixels,
    "Pillow, open": lambda path: np.array(T.Resize(8)(pil_loader(path))),
    "imread": lambda path: opencv().imread(path),
    "read_image": read_image,
    "decode_image": lambda path: decode_image(path, "GRAY"),
    "read_file": lambda path: decode_jpeg(read_file(path)),
    "fromfile": lambda path: opencv().imdecode(np.fromfile(path, np.uint8), 1),
    "read_bytes": lambda path: pixels(io.BytesIO(Path(path).read_bytes())),
}


def epoch(dataset, session=None):
    """The batches, and how many files were read ahead or not, by the reason."""
    torch.manual_seed(0)
    random.seed(0)
    loader = DataLoader(dataset, BATCH, shuffle=True)
    if session is None:
        return list(loader)
    session.report.paths.clear()
    with optimized(session=session) as report:
        batches = list(loader)
    return batches, Counter({k[2] or "on": n for k, n in report.paths.items() if "read_ahead" in k})


_opens = []


def note_open(event, arguments):
    if _opens and event == "open" and str(arguments[0]).rstrip("'").endswith((".jpg", ".png")):
        # With an opener, `open` announces a file that it does not open.
        has_opener = arguments[1] and "opener" in sys._getframe(1).f_locals.get("kwargs", ())
        _opens[0][threading.current_thread().name.partition("_")[0]] += not has_opener


sys.addaudithook(note_open)


@contextmanager
def opens():
    """Counts the images that Python opens, by the thread's name."""
    _opens.append(Counter())
    try:
        yield _opens[0]
    finally:
        _opens.clear()


@pytest.mark.parametrize("name", DATASETS)
def test_it_finds_the_files_of_a_dataset(name, root):
    dataset, session = DATASETS[name](root), Session()
    with opens() as threads:
        batches, states = epoch(dataset, session)
    assert_same(batches, epoch(dataset))
    files = COUNT * (2 if name == "masks" else 1)
    assert states == {"on": files - 3}  # The first three are timed.
    assert threads == {"MainThread": 3, "prefetch-files": files - 3}
    assert not [thread for thread in threading.enumerate() if "prefetch-files" in thread.name]


@pytest.mark.parametrize("name", READERS)
def test_each_reader_opens_a_file_once_and_a_hit_not_at_all(name, root, any_cache):
    dataset, session = listed(root, READERS[name]), Session(cache=any_cache)
    plain, is_by_path = epoch(dataset), name not in ("read_file", "fromfile", "read_bytes")
    for expected in (COUNT, 0 if any_cache and is_by_path else COUNT):
        with opens() as threads:
            batches, states = epoch(dataset, session)
        assert_same(batches, plain)
        assert threads.total() == expected and threads["MainThread"] <= 3
        assert states["on"] >= COUNT - 3


@pytest.mark.parametrize("has_memfd", [True, False])
def test_opencv_is_given_a_copy_and_not_the_slow_file(root, cache, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    path, given, copy = paths_in(root)[0], [], patches._local_copy
    Image.open(path).save(path, progressive=True)  # which OpenCV decodes itself
    monkeypatch.setattr(patches, "_local_copy", lambda data: given.append(data) or copy(data))
    with optimized(cache=cache) as report:
        ours = opencv().imread(path)
    assert np.array_equal(ours, opencv().imread(path))
    assert given == [Path(path).read_bytes()]
    assert sum(count for key, count in report.paths.items() if key[0] == "decode") == 1


def test_it_runs_none_of_the_datasets_code(root):
    calls = []

    class Spy(list):
        def __getitem__(self, index):
            calls.append(index)

        def __getattribute__(self, name):
            calls.append(name)

    dataset = listed(root)
    dataset.spy, dataset.spies = Spy(NAMES), [Spy(NAMES)] * COUNT
    assert epoch(dataset, Session())[1]["on"] and not calls


def test_it_is_off_where_reads_are_quick(root, monkeypatch):
    session, dataset = Session(), listed(root)
    epoch(dataset, session)
    monkeypatch.setattr(ahead, "SLOW_SECONDS", 1000)
    for _ in range(6):
        with opens() as threads:
            _, states = epoch(dataset, session)
    assert set(states) == {ahead.QUICK} and threads == {"MainThread": COUNT}


@pytest.mark.parametrize(
    ("late", "sleeps", "expected"),
    [(3, 1, "on"), (2, 1, ahead.QUICK), (3, 0, ahead.QUICK)],
    ids=["slow storage", "two slow reads", "a busy CPU"],
)
def test_it_takes_three_reads_that_wait_to_turn_it_on(root, monkeypatch, late, sleeps, expected):
    clock = itertools.chain([0, 1] * late, itertools.repeat(0))
    monkeypatch.setattr(ahead, "SLOW_SECONDS", 0.5)
    monkeypatch.setattr(ahead, "perf_counter", clock.__next__)
    monkeypatch.setattr(ahead, "_sleeps", itertools.count(1, sleeps).__next__)
    assert set(epoch(listed(root), Session())[1]) == {expected}


def test_quick_hits_do_not_keep_it_off_for_what_a_full_cache_lacks(root, cache, monkeypatch):
    def preload(file, nbytes):
        clock.now += 1

    dataset = listed(root)
    epoch(Subset(dataset, [index for index in range(COUNT) if index % 6]), Session(cache=cache))
    cache.budget, cache.was_full, clock = 0, True, SimpleNamespace(now=0)
    monkeypatch.setattr(ahead, "SLOW_SECONDS", 0.5)
    monkeypatch.setattr(ahead, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(origin.EncodedFile, "preload", preload)
    assert set(epoch(dataset, Session(cache=cache))[1]) == {"on"}


def test_a_read_that_sleeps_turns_it_on_in_a_worker(root, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(origin.EncodedFile, "preload", lambda *_: time.sleep(0.002))
    with optimize(source := DataLoader(listed(root), BATCH, num_workers=1), "cpu") as loader:
        assert_same(list(loader), list(source))
        assert loader.stats.paths["read_ahead"] == "on"


def test_a_path_that_takes_two_columns_costs_few_guesses(tmp_path, monkeypatch):
    """Each sample then suggests a rule of its own."""
    rows = [(f"class{chr(65 + n)}", f"photo{chr(65 + n)}") for n in range(COUNT)]
    for label, name in rows:
        (tmp_path / label).mkdir()
        (tmp_path / label / name).write_text(name)
    dataset = Files(lambda self, i: tmp_path.joinpath(*self.rows[i]).read_text(), rows=rows)
    fetched, fetch = [], ahead.ReadAhead._fetch
    monkeypatch.setattr("prefetch.vision.read.forecast._MAX_FILES_PER_SAMPLE", 2)
    monkeypatch.setattr(ahead.ReadAhead, "_fetch", lambda *a: fetched.append(a[1]) or fetch(*a))
    with optimized():
        (batch,) = DataLoader(dataset, COUNT)
    assert batch == [name for _, name in rows] and 3 < len(fetched) <= 3 + 2 * COUNT


def test_only_the_start_of_a_large_file_is_read(root, monkeypatch):
    asked = set()
    monkeypatch.setattr(ahead, "_MAX_BYTES", 100)
    monkeypatch.setattr(ahead, "_START_BYTES", 10)
    monkeypatch.setattr(origin.EncodedFile, "preload", lambda file, nbytes: asked.add(nbytes))
    assert epoch(listed(root), Session())[1]["on"] and asked == {10}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
@pytest.mark.parametrize("step", [T.RandomCrop(8), T.Resize(8)], ids=["decoded", "resized"])
def test_a_hit_opens_no_file_while_it_is_off_either(root, cache, monkeypatch, format, step):
    monkeypatch.setattr(ahead, "SLOW_SECONDS", 1000)
    for seed, path in enumerate(paths_in(root)):
        photo(16, 16, seed).save(path, format)
    dataset = listed(root, lambda path: np.array(step(pil_loader(path))))
    epoch(dataset, Session(cache=cache))
    with opens() as threads:
        batches, _ = epoch(dataset, Session(cache=cache))  # as a new worker's
    assert_same(batches, epoch(dataset))
    assert threads.total() <= 2


def test_an_index_of_another_type_is_not_searched_for(root):
    class Index(int):
        def __eq__(self, other):
            compared.append(other)
            return int(self) == other

    compared, guesser = [], Guesser(ConcatDataset([listed(root)]))
    rule = guesser.rules_for(paths_in(root)[9], [9])[0]
    assert guesser.path(rule, Index(20)) == paths_in(root)[20] and not compared


def test_loading_a_kernel_is_not_taken_for_the_datasets_reading(monkeypatch):
    probed = KERNELS["copy"]._replace(probe=Path(__file__).read_text)
    monkeypatch.setitem(KERNELS, "copy", probed)
    monkeypatch.delitem(registry, "copy")
    dataset = Files(lambda self, i: callable(kernels.find("copy")))
    session = Session()
    epoch(dataset, session)
    assert session.files.ahead._probes == []


def test_it_stops_guessing_when_guesses_miss(root):
    dataset, session = listed(root), Session()
    epoch(dataset, session)
    photo(16, 16).save(f"{root}/other.png")
    dataset.load = lambda self, i: pixels(f"{root}/other.png")
    plain = epoch(dataset)
    for _ in range(3):
        with opens() as threads:
            batches, states = epoch(dataset, session)
        assert_same(batches, plain)
    assert set(states) == {ahead.MISSED} and threads == {"MainThread": COUNT}


def by_renaming(path, data):
    Path(f"{path}.new").write_bytes(data)
    os.replace(f"{path}.new", path)


@pytest.mark.parametrize("write", [by_renaming, lambda path, data: Path(path).write_bytes(data)])
@pytest.mark.parametrize("name", ["Pillow", "imread", "read_image"])
def test_a_file_that_has_changed_since_is_read_again(name, write, root, any_cache):
    def read(path):
        if session.images is not None:
            session.files.ahead.stop()  # The threads have read the old file by now.
        write(path, encode(photo(16, 16, random.randrange(100, 10**6))))
        return READERS[name](path)

    dataset, session = listed(root, read), Session(cache=any_cache)
    epoch(listed(root, READERS[name]), session)
    batches, states = epoch(dataset, session)
    assert_same(batches, epoch(dataset))
    assert states["on"] > COUNT / 2


def test_a_relative_path_follows_the_working_directory(tmp_path, monkeypatch):
    def read(self, index):
        os.chdir(tmp_path / "ab"[index % 2])
        return Path(self.names[index]).read_text()

    for folder in "ab":
        (tmp_path / folder).mkdir()
        for name in NAMES:
            (tmp_path / folder / name).write_text(folder)
    monkeypatch.chdir(tmp_path)
    dataset = Files(read, names=NAMES)
    batches, states = epoch(dataset, Session())
    assert batches == epoch(dataset) and states["on"]


def test_a_missing_file_raises_in_its_turn(root):
    loaded = []
    dataset = listed(root, lambda path: loaded.append(path) or pixels(path))
    os.remove(dataset.paths[7])
    with optimized() as report, pytest.raises(FileNotFoundError, match=NAMES[7]):
        list(DataLoader(dataset, BATCH))
    assert loaded == dataset.paths[:8] and report.paths["read_ahead", True, ""]


@pytest.mark.skipif(os.name != "posix", reason="counts file descriptors, and forks")
def test_descriptors_are_bounded_and_no_thread_meets_a_fork(tmp_path, monkeypatch):
    def read(self, index):
        if index == 100:
            if (child := os.fork()) == 0:
                os._exit(0)
            os.waitpid(child, 0)
            assert not [t for t in threading.enumerate() if "prefetch-files" in t.name]
            assert before + 16 < psutil.Process().num_fds() < before + 70
        return int((tmp_path / f"{index}.txt").read_text())

    for index in range(300):
        (tmp_path / f"{index}.txt").write_text(str(index))
    before = psutil.Process().num_fds()
    with optimized():
        (batch,) = DataLoader(Files(read), batch_sampler=[list(range(300))])
    assert batch.tolist() == list(range(300))
    assert psutil.Process().num_fds() <= before


@pytest.mark.skipif(os.name != "posix", reason="counts file descriptors")
def test_descriptors_are_bounded_if_a_batch_is_loaded_in_another_order(tmp_path):
    def load(indices):
        for index in (0, 1, 2, 3, 250, 200, 150, 100, 50):
            (tmp_path / f"{index}.txt").read_text()
            session.files.ahead.stop()  # which lets the threads finish
        return [psutil.Process().num_fds()]

    for index in range(300):
        (tmp_path / f"{index}.txt").touch()
    before, session = psutil.Process().num_fds(), Session()
    with optimized(session=session):
        (during,) = DataLoader(Files(None, __getitems__=load), batch_sampler=[list(range(300))])
    assert before + 16 < during < before + 70


@pytest.mark.skipif(os.name != "posix", reason="limits file descriptors")
def test_it_gives_way_when_few_descriptors_are_to_spare(tmp_path):
    def read(self, index):
        text = (tmp_path / f"{index}.txt").read_text()
        session.files.ahead.stop()  # which lets the threads finish
        for descriptor in [os.open(tmp_path, os.O_RDONLY) for _ in range(25)]:
            os.close(descriptor)
        return int(text)

    for index in range(64):
        (tmp_path / f"{index}.txt").write_text(str(index))
    resource, session = pytest.importorskip("resource"), Session()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with optimized(session=session) as report:
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30, limits[1]))
        try:
            (batch,) = DataLoader(Files(read), batch_sampler=[list(range(64))])
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert batch.tolist() == list(range(64)) and report.paths["read_ahead", False, ahead.CROWDED]


@pytest.mark.skipif(sys.platform != "linux", reason="counts a thread's waits")
def test_a_project_may_have_a_package_named_resource(root, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setitem(sys.modules, "resource", SimpleNamespace())
    monkeypatch.setattr(origin.EncodedFile, "preload", lambda *_: time.sleep(0.002))
    assert epoch(listed(root), Session())[1]["on"]


@pytest.mark.parametrize("batch_size", [None, 2, 32])
def test_few_files_are_timed_however_small_the_batches(root, monkeypatch, batch_size):
    timed = []
    monkeypatch.setattr(ahead, "SLOW_SECONDS", 1000)
    monkeypatch.setattr(origin.EncodedFile, "preload", lambda file, _: timed.append(file))
    dataset = Subset(listed(root, lambda path: Image.open(path).width), [0, 1, 2, 3] * 64)
    with optimized():
        list(DataLoader(dataset, batch_size))
    assert len(timed) == 4
