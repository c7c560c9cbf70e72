"""`skip_unreadable`: what is skipped, what takes its place, and what still raises."""

import errno
import gc
import io
import os
import pickle
import random
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchvision.datasets.folder import pil_loader
from torchvision.io import decode_jpeg, read_file, read_image

import prefetch
from tests.vision.images.support import encode, photo

cv2 = pytest.importorskip("cv2")

COUNT = 8
GOOD = encode(photo(16, 16))
DAMAGE = {
    "missing": os.remove,
    "empty": lambda path: Path(path).write_bytes(b""),
    "no image": lambda path: Path(path).write_bytes(b"<html>"),
    "cut short": lambda path: Path(path).write_bytes(GOOD[:300]),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def checked(path):
    image = cv2.imread(path)
    assert image is not None
    return image


READERS = {
    "Pillow": lambda path: Image.open(path).convert("RGB"),
    "Pillow, open": pil_loader,
    "Pillow, bytes": lambda path: Image.open(io.BytesIO(Path(path).read_bytes())).convert("RGB"),
    "read_image": read_image,
    "read_file": lambda path: decode_jpeg(read_file(path)),
    "imread, cvtColor": lambda path: cv2.cvtColor(cv2.imread(path), 4),
    "imread, sliced": lambda path: cv2.imread(path)[..., ::-1],
    "imread, checked": checked,
    "imdecode": lambda path: cv2.imdecode(np.fromfile(path, np.uint8), 1).copy(),
}


class Files(Dataset):
    """A sample is its index, once its file has been read."""

    def __init__(self, paths, read=pil_loader):
        self.paths, self.read = paths, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.read(self.paths[index])
        return index


@pytest.fixture
def paths(write):
    return [write(GOOD, f"{index}.jpg") for index in range(COUNT)]


def skipping(dataset, limit, cache=False, **options):
    source = DataLoader(dataset, **{"batch_size": 4} | options)
    return prefetch.optimize(source, "cpu", skip_unreadable=limit, cache=cache)


def run(loader):
    """The batches of an epoch, and its warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        batches = [torch.as_tensor(batch).tolist() for batch in loader]
    ours = [each for each in caught if "skip_unreadable" in str(each.message)]
    assert all(each.category is RuntimeWarning for each in ours if ".jpg" in str(each.message))
    return batches, [str(each.message) for each in ours]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_the_next_sample_of_the_batch_takes_the_place(name, cache, paths):
    bad = [paths[index] for index in (1, 2, 4, 7)]
    for damage, path in zip(DAMAGE.values(), bad, strict=True):
        damage(path)
    with skipping(Files(paths, READERS[name]), 4, cache) as loader:
        batches, texts = run(loader)
        assert batches == [[0, 3, 3, 3], [5, 5, 6, 5]]
        assert all(path in text for path, text in zip(bad, texts, strict=True))
        assert run(loader) == (batches, [])
        assert loader.stats.unreadable_files == bad
        assert "4 skipped" in str(loader.stats)
        assert pickle.loads(pickle.dumps(loader.stats)).unreadable_files == bad


@pytest.mark.parametrize("persistent", [False, True])
def test_all_workers_and_epochs_share_the_allowance(paths, persistent, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    os.remove(paths[1])
    with skipping(Files(paths), 1, num_workers=2, persistent_workers=persistent) as loader:
        (batches, texts), again = run(loader), run(loader)
        assert batches == [[0, 2, 2, 3], [4, 5, 6, 7]] and again == (batches, [])
        assert len(texts) == 1 and loader.stats.unreadable_files == [paths[1]]
        os.remove(paths[6])  # The other worker's.
        with pytest.raises(FileNotFoundError, match=r"6\.jpg is unreadable, and skip_unreadable=1"):
            run(loader)
    assert list(tmp_path.glob("prefetch-unreadable-*"))
    del loader
    gc.collect()
    assert not list(tmp_path.glob("prefetch-unreadable-*"))


@pytest.mark.parametrize("limit", [0, 1])
def test_one_file_too_many_raises_its_own_error(paths, limit):
    for path in paths[:2]:
        DAMAGE["no image"](path)
    with skipping(Files(paths), limit) as loader, pytest.raises(Image.UnidentifiedImageError) as e:
        run(loader)
    assert paths[limit] in str(e.value)


def test_files_over_the_allowance_fail_their_own_batch_and_no_other(paths):
    options = {"batch_size": 3, "num_workers": 2, "persistent_workers": True}
    for path in paths[3:5]:  # The second worker's.
        os.remove(path)
    with skipping(Files(paths), 2, **options) as loader:
        run(loader)
        for path in paths[:2]:
            os.remove(path)
        batches = iter(loader)
        with pytest.raises(FileNotFoundError, match=r"0\.jpg is unreadable"):
            next(batches)
        assert [batch.tolist() for batch in batches] == [[5, 5, 5], [6, 7]]


def test_the_choice_draws_nothing_and_keeps_to_the_samplers_indices(paths):
    def states():
        return torch.rand(()).item(), random.getstate(), np.random.get_state()[1].tolist()

    def epoch():
        torch.manual_seed(0)
        with skipping(Files(paths), 1, sampler=[6, 0, 3], batch_size=1) as loader:
            return run(loader)[0], states()

    _, expected = epoch()
    os.remove(paths[0])
    assert epoch() == ([[6], [6], [3]], expected)


@pytest.mark.parametrize(
    ("wrap", "options", "expected"),
    [
        (lambda files: Subset(files, [3, 2, 0, 1]), {}, [[3, 2, 1, 1]]),
        (lambda files: files, {"batch_size": None}, [1, *range(1, COUNT)]),
        (lambda files: files, {"batch_size": 1, "batch_sampler": [np.arange(2)]}, [[1, 1]]),
    ],
    ids=["__getitems__", "unbatched", "an array of indices"],
)
def test_other_ways_to_fetch(paths, wrap, options, expected):
    os.remove(paths[0])
    with skipping(wrap(Files(paths)), 1, **options) as loader:
        assert run(loader)[0] == expected


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"sampler": [0, 2, 4, 6]}, 0),
        ({"sampler": np.arange(0, 8, 2)}, 1),
        ({"batch_sampler": [[0], [2], [4], [6]]}, 0),
        ({"sampler": DistributedSampler(range(COUNT), 2, 0, shuffle=False)}, 0),
        ({"sampler": SubsetRandomSampler([0, 2, 4, 6])}, 0),
        ({"sampler": WeightedRandomSampler([1e9, 0, 1, 0, 1, 0, 1, 0], 4)}, 0),
    ],
)
def test_a_first_sample_is_replaced_by_one_of_the_samplers(paths, options, workers):
    os.remove(paths[0])
    source = DataLoader(Files(paths), num_workers=workers, **options)
    with prefetch.optimize(source, "cpu", skip_unreadable=1) as loader:
        batches = run(loader)[0]
    with prefetch.enable(skip_unreadable=1):
        batches += run(source)[0]
    assert len(batches) == 8 and {index for (index,) in batches} <= {2, 4, 6}


def test_no_index_is_made_up_for_a_sampler_of_the_programs_own(paths):
    os.remove(paths[0])
    with (
        skipping(Files(paths), 1, sampler=iter([0, 2]), batch_size=1) as loader,
        pytest.raises(FileNotFoundError, match="no readable sample"),
    ):
        run(loader)


def test_one_file_that_every_sample_needs_raises(tmp_path):
    with (
        skipping(Files([str(tmp_path / "missing.jpg")] * COUNT), 1) as loader,
        pytest.raises(FileNotFoundError, match="no readable sample"),
    ):
        run(loader)


def test_a_long_run_of_bad_files_is_within_a_large_allowance(paths):
    tried, missing = [], [f"{paths[0]}.{number}" for number in range(250)]
    dataset = Files([*missing, *paths[:6]], lambda path: tried.append(path) or pil_loader(path))
    with skipping(dataset, 250, batch_size=128) as loader:
        batches, texts = run(loader)
    assert batches == [[250] * 128, [250] * 122 + list(range(250, 256))] and len(texts) == 250
    assert len(tried) < 5 * len(dataset)


def test_a_batch_that_meets_another_bad_file_as_it_loads_again(paths):
    def read(path):
        calls.append(path)
        pil_loader(f"{path}.partner" if len(calls) == 8 else path)  # as a mosaic's choice may be

    calls = []
    os.remove(paths[1])
    with skipping(Subset(Files(paths, read), range(4)), 2) as loader:
        assert run(loader)[0] == [[0, 2, 2, 3]]
        assert loader.stats.unreadable_files == [paths[1], f"{paths[0]}.partner"]


def test_a_dataset_may_try_another_file_before_it_raises_the_first_error(paths):
    def read(path):
        try:
            pil_loader(path)
        except OSError:
            with suppress(OSError):
                return pil_loader(f"{path}.png")
            raise

    os.remove(paths[1])
    with skipping(Files(paths, read), 1) as loader:
        assert run(loader)[0][0] == [0, 2, 2, 3] and loader.stats.unreadable_files == [paths[1]]


def test_ranks_stay_in_step_and_take_none_of_each_others_samples(paths):
    def rank(number):
        sampler = DistributedSampler(paths, 2, number, shuffle=False)
        with skipping(Files(paths), 1, sampler=sampler, batch_size=3) as loader:
            return run(loader)[0]

    os.remove(paths[6])
    assert [rank(0), rank(1)] == [[[0, 2, 4], [0]], [[1, 3, 5], [7]]]


@pytest.mark.parametrize("workers", [0, 1])
def test_enable_skips_too_and_warns_in_this_process(paths, workers):
    os.remove(paths[1])
    with prefetch.enable(skip_unreadable=1):
        batches, (text,) = run(DataLoader(Files(paths), 4, num_workers=workers))
    assert batches == [[0, 2, 2, 3], [4, 5, 6, 7]] and paths[1] in text


def test_a_datasets_own_except_comes_first(paths):
    def read(path):
        with suppress(OSError):
            pil_loader(path)

    os.remove(paths[1])
    with skipping(Files(paths, read), 1) as loader:
        assert run(loader) == ([[0, 1, 2, 3], [4, 5, 6, 7]], [])


def translated(path):
    try:
        pil_loader(f"{path}.missing")
    except OSError as error:
        raise OSError("the dataset's own") from error


def closed_too_soon(path):
    with open(path, "rb") as file:
        image = Image.open(file)
    image.load()


def out_of_descriptors(path):
    class Stream(io.BytesIO):
        def read(self, *size):
            raise OSError(errno.EMFILE, "Too many open files")

    Image.open(Stream())


@pytest.mark.parametrize(
    ("read", "error"),
    [
        (translated, OSError),
        (closed_too_soon, ValueError),
        (out_of_descriptors, OSError),
        (lambda path: Image.open(None), AttributeError),
        (lambda path: Path(f"{path}.txt").read_text(), FileNotFoundError),
        (lambda path: pil_loader(path).resize((-1, 1)), ValueError),
        (lambda path: (cv2.imread(f"{path}.optional"), 1 + ""), TypeError),
        (lambda path: (cv2.imread(path), len(None)), TypeError),
    ],
)
def test_other_errors_are_never_swallowed(paths, read, error):
    dataset = Files(paths, lambda path: path == paths[1] and read(path))
    with skipping(dataset, COUNT) as loader, pytest.raises(error):
        run(loader)


def test_an_iterable_dataset_gets_a_warning_and_raises(paths):
    class Stream(IterableDataset):
        def __iter__(self):
            return (pil_loader(path).width for path in paths)

    with skipping(Stream(), 1) as loader:
        (text,) = run(loader)[1]
        assert "no effect on an iterable dataset" in text
        os.remove(paths[5])
        with pytest.raises(FileNotFoundError):
            run(loader)
