"""Whatever happens to the images or the cache, `optimize` gives the uncached batches."""

import errno
import gc
import multiprocessing
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import PIL
import pytest
import torch
from PIL import ImageFile
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import prefetch
from prefetch import janitor
from prefetch.vision.cache import cache, entry, notes
from tests.support import assert_same
from tests.vision.cache.pipelines import (
    COUNT,
    PIPELINES,
    Pair,
    epoch,
    files_in,
    size_of_entries,
    training,
    validation,
    write_images,
)

TICK = 0.02  # longer than one of the file system's clock
READERS = ["training", "validation", "own files", "imread", "torchvision.io"]


def start_program(work):
    def run():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        work()

    program = multiprocessing.get_context("fork").Process(target=run)
    program.start()
    return program


def exit_code(program):
    program.join(60)
    return program.exitcode


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_an_image_replaced_by_one_of_the_same_size_and_time(request, folder, name, is_old):
    _, decodings, build = PIPELINES[name]
    first, second = (folder / path for path in files_in(folder)[:2])
    first.write_bytes(first.read_bytes().ljust(9000, b"\0"))
    before = first.stat()
    if is_old:
        request.getfixturevalue("settled")
        time.sleep(TICK)
    with Pair(build(folder)) as pair:
        pair.misses()
        size = pair.cached.stats.cache.size
        other = write_images(folder / "other", seed=50) / "class" / second.name
        first.write_bytes(other.read_bytes().ljust(9000, b"\0"))
        os.utime(first, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert [pair.misses(), pair.misses()] == [decodings, 0]
        assert pair.cached.stats.cache.size == size


def test_a_resize_changed_between_epochs(folder):
    dataset = ImageFolder(folder, validation())
    resize, crop = dataset.transform.transforms[:2]
    changes = [(resize, "size", 24), (resize, "interpolation", 3), (crop, "size", (20, 20))]
    with Pair(dataset) as pair:
        pair.misses()
        for change in changes:
            setattr(*change)
            assert [pair.misses(), pair.misses()] == [COUNT, 0]


@pytest.mark.parametrize("steps", [training, validation])
def test_fidelities_and_transforms_share_a_folder(folder, kept, steps):
    misses = []
    for fidelity in ("draft", "close", "exact", "draft"):
        for transform in (steps(), training(30), validation(30)):
            with Pair(ImageFolder(folder, transform), kept, fidelity=fidelity) as pair:
                misses.append(pair.misses())
    assert misses[0] == COUNT and 0 in misses[3:]


@pytest.mark.parametrize("name", READERS)
def test_two_datasets_with_the_same_relative_paths(tmp_path, kept, monkeypatch, settled, name):
    _, decodings, build = PIPELINES[name]
    homes = [write_images(tmp_path / f"{seed}/images", seed=seed).parent for seed in (0, 50)]
    for expected in (COUNT * decodings, 0):
        for home in homes:
            monkeypatch.chdir(home)
            with Pair(build(type(home)("images")), kept) as pair:
                assert pair.misses() == expected


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("training", None),
        ("validation", None),
        ("imread", "cv2.__version__"),
        ("torchvision.io", "torchvision.__version__"),
    ],
)
def test_another_version_of_a_decoder(folder, monkeypatch, name, version):
    _, decodings, build = PIPELINES[name]
    with Pair(build(folder)) as pair:
        pair.misses()
        if version is None:
            key = notes.MAIN_KEYS[False]
            monkeypatch.setitem(notes.MAIN_KEYS, False, key.replace(PIL.__version__, "99.0"))
        else:
            monkeypatch.setattr(version, "99.0")
        assert [pair.misses(), pair.misses()] == [COUNT * decodings, 0]


def test_a_cache_of_another_format_is_left_alone(folder, kept, monkeypatch):
    with monkeypatch.context() as other:
        other.setattr(cache, "FORMAT", 99)
        other.setattr(entry, "FORMAT", 99)
        with Pair(ImageFolder(folder, training()), kept) as pair:
            pair.misses()
    theirs = {path: path.read_bytes() for path in kept.rglob("*.pixels")}
    with Pair(ImageFolder(folder, training()), kept) as pair:
        assert pair.misses() == len(theirs) == COUNT
    assert all(path.read_bytes() == content for path, content in theirs.items())


@pytest.mark.parametrize("spoil", [lambda a: a[:1], lambda a: a[:, 1:], lambda a: a.astype("i2")])
def test_a_resized_entry_that_is_not_its_window_is_a_miss(folder, kept, spoil, monkeypatch):
    def save_spoilt(self, origin, recipe, array, *rest):
        save(self, origin, recipe, spoil(array), *rest)

    save = cache.Cache.save
    with Pair(ImageFolder(folder, validation()), kept) as pair:
        with monkeypatch.context() as patch:
            patch.setattr(cache.Cache, "save", save_spoilt)
            pair.misses()
        assert [pair.misses(), pair.misses()] == [COUNT, 0]


@pytest.mark.parametrize("change", ["images", "resize", "paths"])
def test_entries_out_of_date_do_not_fill_a_kept_cache_for_good(folder, kept, change, request):
    def run(size):
        gc.collect()
        time.sleep(TICK)
        with Pair(ImageFolder(folder, validation(size)), kept, COUNT * 4096) as pair:
            return pair.misses()

    run(20)
    request.getfixturevalue("settled")  # The next run renews stamps, which must not count as use.
    if change == "images":
        write_images(folder, seed=50)
    if change == "paths":
        folder = folder.rename(folder.with_name("moved"))
    assert [run(24 if change == "resize" else 20) for _ in range(3)][::2] == [COUNT, 0]


def assert_one_entry_each(loader):
    store = loader._extension.cache.store
    assert (len(list(store.entries())), loader.stats.cache.size) == (COUNT, size_of_entries(store))


def test_two_programs_fill_one_folder_at_once(folder, kept):
    def train():
        with Pair(ImageFolder(folder, training()), kept) as pair:
            together.wait()
            for _ in range(3):
                pair.misses()

    together = multiprocessing.get_context("fork").Barrier(2, timeout=60)
    assert [exit_code(program) for program in [start_program(train) for _ in "ab"]] == [0, 0]
    with Pair(ImageFolder(folder, training()), kept) as pair:
        assert pair.misses() == 0
        assert_one_entry_each(pair.cached)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_writer_killed_in_the_middle_of_an_entry(folder, kept, temporary, is_kept):
    def write_half(file, *arguments):
        def write(data):
            file.write(data[: max(len(data) // 2, 1000)])
            file.flush()
            if len(data) > 1000:
                os.kill(os.getpid(), signal.SIGKILL)

        whole(SimpleNamespace(write=write), *arguments)

    def train():
        entry.write = write_half
        janitor.after_exit = lambda *_: None  # as if it had been killed too
        epoch(prefetch.optimize(DataLoader(dataset), "cpu", cache=kept if is_kept else True))

    whole, dataset = entry.write, ImageFolder(folder, training())
    assert exit_code(start_program(train)) == -signal.SIGKILL
    root = kept if is_kept else temporary
    assert len(list(root.rglob("*.pixels"))) == 1
    with Pair(dataset, kept if is_kept else True) as pair:
        assert len(list(root.rglob("*.pixels"))) == is_kept
        assert [pair.misses(), pair.misses()] == [COUNT, 0]
        assert_one_entry_each(pair.cached)
    del pair
    gc.collect()
    # This process keeps a temporary cache until it ends.
    assert len(list(root.rglob("*.lease"))) == (not is_kept)


def test_a_program_that_ends_removes_its_temporary_cache(folder, temporary):
    def train():
        source = DataLoader(ImageFolder(folder, training()), num_workers=1, persistent_workers=True)
        alive.append(iter(prefetch.optimize(source, "cpu", cache=True)))
        next(alive[0])
        assert any(temporary.rglob("*.pixels"))

    alive = []
    assert exit_code(start_program(train)) == 0
    assert list(temporary.iterdir()) == []


def each_file(act):
    def damage(root):
        for path in filter(Path.is_file, list(root.rglob("*"))):
            with suppress(FileNotFoundError):  # A worker is replacing this entry.
                act(path)

    return damage


DAMAGE = {
    "cut short": each_file(lambda path: os.truncate(path, path.stat().st_size // 2)),
    "emptied": each_file(lambda path: os.truncate(path, 0)),
    "zeroed": each_file(
        lambda p: p.write_bytes(p.read_bytes()[:500].ljust(p.stat().st_size, b"\0"))
    ),
    "deleted": each_file(os.unlink),
    "folder deleted": lambda root: [shutil.rmtree(own, True) for own in root.iterdir()],
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("is_kept", "workers"), [(False, 0), (True, 1)])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_files_damaged_during_a_run(folder, kept, temporary, damage, is_kept, workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    root = kept if is_kept else temporary
    with Pair(ImageFolder(folder, validation()), kept if is_kept else True, **options) as pair:
        pair.misses()
        batches = []
        for batch in pair.cached:
            batches.append(batch)
            damage(root)
        assert_same(batches, list(pair.uncached))
        damage(root)
        assert pair.misses() == COUNT
        pair.misses()
        assert pair.misses() == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_folder_that_is_still_being_deleted_is_joined_later(kept, monkeypatch):
    def lose_the_race(*arguments, **options):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))

    opened = cache.open_cache(kept, None)
    shutil.rmtree(kept)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "Lease", lose_the_race)
        opened.supervise({})
    opened.supervise({})
    assert list(kept.rglob("*.lease"))


def fill_the_disk(monkeypatch):
    def write(file, *arguments):
        file.write(b"start")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(entry, "write", write)


def nearly_fill_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**9, free=10**6))


def make_read_only(monkeypatch):
    def open_for_reading(path, flags, *mode):
        if "prefetch-cache" in str(path) and flags & os.O_RDWR:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return original(path, flags, *mode)

    original = os.open
    monkeypatch.setattr(os, "open", open_for_reading)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", [fill_the_disk, nearly_fill_the_disk, make_read_only])
def test_a_disk_that_takes_no_more_gives_one_warning(folder, kept, monkeypatch, fault, workers):
    dataset = ImageFolder(folder, training())
    with Pair(torch.utils.data.Subset(dataset, [0, 1]), kept) as pair:
        pair.misses()
    fault(monkeypatch)
    with (
        pytest.warns(RuntimeWarning, match="cannot write to the image cache") as warnings,
        Pair(dataset, kept, num_workers=workers) as pair,
    ):
        assert [pair.misses(), pair.misses()] == [COUNT - 2] * 2
    assert sum("image cache" in str(warning.message) for warning in warnings) == 1
    assert "cannot write to it" in pair.cached.stats.paths["cache"]
    assert len(list(kept.rglob("*.pixels"))) == 2


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_failed_decode_is_never_cached(tmp_path, monkeypatch, suffix):
    folder = write_images(tmp_path / "images", suffix)
    path = folder / files_in(folder)[0]
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    with Pair(ImageFolder(folder, training())) as pair:
        for _ in range(2):
            with pytest.raises(OSError, match="truncated"):
                epoch(pair.cached)
            with monkeypatch.context() as lenient:
                lenient.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
                pair.misses()
        path.write_bytes(content)
        pair.misses()
        assert pair.misses() == 0


def test_a_deleted_image_is_not_served(folder, settled):
    with Pair(PIPELINES["own files"][2](folder)) as pair:
        pair.misses()
        os.unlink(files_in(folder)[0])
        with pytest.raises(FileNotFoundError):
            epoch(pair.cached)
