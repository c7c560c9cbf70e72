"""What the cache serves, through `optimize`."""

import gc
import io
import pickle
import random
import tempfile
import time
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import prefetch
from tests.support import assert_same, numbered_loader
from tests.vision.cache.pipelines import (
    COUNT,
    NORMALIZE,
    PIPELINES,
    Files,
    Pair,
    epoch,
    training,
    validation,
    write_images,
)


@pytest.mark.parametrize("name", PIPELINES)
def test_the_second_epoch_decodes_nothing_and_equals_the_uncached(tmp_path, name):
    suffix, decodings, build = PIPELINES[name]
    with Pair(build(write_images(tmp_path / "images", suffix))) as pair:
        assert [pair.misses() for _ in range(3)] == [COUNT * decodings, 0, 0]
        assert pair.cached.stats.cache.hits == 2 * COUNT * decodings
        assert pair.cached.stats.paths["cache"] == "on"


@pytest.mark.parametrize("fidelity", ["exact", "close", "draft"])
def test_crops_keep_varying(folder, fidelity):
    with Pair(ImageFolder(folder, training()), fidelity=fidelity) as pair:
        seen = set()
        for _ in range(4):
            pair.misses()
            seen.add(pair.batches[0][0].sum().item())
        assert len(seen) == 4 and pair.cached.stats.cache.hits == 3 * COUNT


@pytest.mark.parametrize(
    ("start", "persistent"), [("fork", False), ("fork", True), ("spawn", True)]
)
def test_one_copy_serves_all_workers_and_loaders(folder, temporary, start, persistent):
    dataset = ImageFolder(folder, training())
    workers = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": persistent}
    with Pair(dataset, shuffle=True, **workers) as pair, Pair(dataset) as other:
        assert [pair.misses(), pair.misses(), other.misses()] == [COUNT, 0, 0]
        assert len(list(temporary.rglob("*.pixels"))) == COUNT


def test_a_temporary_cache_serves_a_loader_that_is_built_again(folder, temporary):
    source = DataLoader(ImageFolder(folder, training()), num_workers=1, persistent_workers=True)
    loader = prefetch.optimize(source, "cpu", cache=True)
    epoch(loader)
    assert len(list(temporary.rglob("*.pixels"))) == COUNT
    del loader
    gc.collect()
    loader = prefetch.optimize(source, "cpu", cache=True)
    epoch(loader)
    assert (loader.stats.cache.hits, loader.stats.cache.misses) == (COUNT, 0)


def test_a_pickled_loader_outlives_the_original(folder):
    source = DataLoader(ImageFolder(folder, training()))
    loader = pickle.loads(pickle.dumps(prefetch.optimize(source, "cpu", cache=True)))
    gc.collect()
    epoch(loader), epoch(loader)
    assert loader.stats.cache.hits == COUNT


def test_a_kept_cache_serves_the_next_run_and_holds_all_files(folder, kept, temporary):
    for expected in (COUNT, 0):
        with Pair(ImageFolder(folder, validation()), kept) as pair:
            assert pair.misses() == expected
        del pair
        gc.collect()
    assert list(temporary.iterdir()) == []


def test_a_full_cache_keeps_its_part_and_decodes_the_rest(tmp_path, kept):
    folder, half = write_images(tmp_path / "images", "png", size=(72, 64)), COUNT // 2 * 16384
    with Pair(ImageFolder(folder, training()), kept, half, shuffle=True, num_workers=2) as pair:
        assert [pair.misses() for _ in range(3)] == [COUNT, COUNT // 2, COUNT // 2]
        assert sum(path.stat().st_size for path in kept.rglob("*") if path.is_file()) <= half
        assert str(pair.cached.stats.cache) == "33% hits (8 of 24), 65.5 kB of 65.5 kB"
        assert str(pair.cached.stats.cache) in str(pair.cached.stats)


def test_draft_stores_a_reduced_copy_and_a_larger_crop_gets_its_own(tmp_path):
    pytest.importorskip("simplejpeg")
    dataset = ImageFolder(write_images(tmp_path / "images", size=(640, 480)), training(16))
    with Pair(dataset, fidelity="draft") as pair:
        assert [pair.misses(), pair.misses()] == [COUNT, 0]
        assert pair.cached.stats.cache.size < COUNT * 640 * 480 * 3 / 12
        dataset.transform = training(300)
        assert pair.misses() == COUNT


@pytest.mark.parametrize(
    "steps",
    [
        [v1.Resize(40), v1.RandomCrop(32), v1.RandomHorizontalFlip(), v1.RandomVerticalFlip()],
        [
            v1.Resize((30, 40)),
            v1.RandomApply([v1.ColorJitter(0.5)]),
            v1.Lambda(lambda image: image),
        ],
        [v1.Resize(40), v1.RandomResizedCrop(16)],
    ],
)
def test_random_steps_after_a_cached_resize(folder, steps):
    with Pair(ImageFolder(folder, v1.Compose([*steps, *NORMALIZE]))) as pair:
        misses = [pair.misses() for _ in range(4)]
        assert misses[0] == COUNT and sum(misses) <= 2 * COUNT  # at most one entry for each layout
        assert all(images.is_contiguous() for images, _ in pair.batches)


@pytest.mark.parametrize("shape", [(81, 64), (37, 70), (20, 20)])
@pytest.mark.parametrize(("size", "crop"), [(20, 15), (33, (18, 31)), ((21, 30), 16), (20, 24)])
def test_cached_validation_images_are_torchvisions(tmp_path, shape, size, crop):
    steps = [v1.Resize(size, v1.InterpolationMode.BICUBIC), v1.CenterCrop(crop), *NORMALIZE]
    dataset = ImageFolder(write_images(tmp_path / "images", size=shape), v1.Compose(steps))
    source = DataLoader(dataset, COUNT)
    with prefetch.optimize(source, "cpu", fidelity="exact", cache=True) as loader:
        assert_same([*loader, *loader], [*source, *source])
        assert loader.stats.cache.hits == COUNT


def recompressed(path):
    file = io.BytesIO()
    Image.open(path).save(file, "JPEG", quality=random.randrange(10, 90))
    return training()(Image.open(file))


def recompressed_by_opencv(path):
    import cv2

    quality = [cv2.IMWRITE_JPEG_QUALITY, random.randrange(10, 90)]
    return cv2.imdecode(cv2.imencode(".jpg", cv2.imread(path), quality)[1], cv2.IMREAD_COLOR)


def recompressed_by_torchvision(path):
    return v2.JPEG((10, 90))(v2.PILToTensor()(Image.open(path)))


def resized_at_random(path):
    return training()(v1.Resize(random.randrange(20, 60))(Image.open(path)))


def downloaded(path):
    with tempfile.NamedTemporaryFile(suffix=".jpg") as download:
        download.write(Path(path).read_bytes())
        download.flush()
        return validation()(Image.open(download.name))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "load",
    [
        recompressed,
        recompressed_by_opencv,
        recompressed_by_torchvision,
        resized_at_random,
        downloaded,
    ],
)
def test_what_never_comes_again_stays_out(folder, kept, load, workers):
    with Pair(Files(folder, load), kept, num_workers=workers) as pair:
        time.sleep(0.02)  # a tick of the file system's clock, which dates the downloads
        assert [pair.misses() for _ in range(3)] == [COUNT, 0, 0]
        assert pair.cached.stats.cache.hits == 2 * COUNT
        assert len(list(kept.rglob("*.pixels"))) == COUNT


def test_the_paths_say_when_nothing_is_decoded():
    with prefetch.optimize(numbered_loader(), "cpu", cache=True) as loader:
        assert torch.cat([labels for _, labels in loader]).tolist() == list(range(24))
        assert loader.stats.paths["cache"] == "off: nothing is decoded from files or bytes"
