"""Packed entries: when they are chosen, and that they give the plain loader's batches."""

import random

import numpy as np
import psutil
import pytest
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import prefetch
from prefetch.compiled.registry import registry
from prefetch.vision import kernels
from prefetch.vision.cache import EncodedFile, notes, open_cache
from prefetch.vision.cache.cache import packed_share, store_in
from tests.vision.cache.pipelines import (
    COUNT,
    NORMALIZE,
    Files,
    Pair,
    epoch,
    files_in,
    load,
    picture,
    read_for_a_patch,
    training,
    validation,
    write_images,
)

pytest.importorskip("simplejpeg")
pytestmark = pytest.mark.usefixtures("settled")

SIZE = 400, 300
RAW = COUNT * SIZE[0] * SIZE[1] * 3
TIGHT = RAW // 2


@pytest.fixture
def folder(tmp_path):
    return write_images(tmp_path / "images", size=SIZE)


def two_views(path):
    image = Image.open(path).convert("RGB")
    return training()(image), training(24)(image), np.array(image)


@pytest.mark.parametrize(("budget", "share"), [(2 * RAW, 0), (TIGHT, 1)])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_is_packed_unless_it_fits_as_pixels(folder, kept, budget, share, workers):
    with Pair(ImageFolder(folder, training()), kept, budget, num_workers=workers) as pair:
        assert [pair.misses() for _ in range(3)] == [COUNT, 0, 0]
        figures = pair.cached.stats.cache
    assert figures.packed == share * 3 * COUNT and packed_share(store_in(kept)) == share
    assert ("100% packed" in str(figures)) == (figures.size < RAW) == share


def test_a_dataset_of_unknown_size_is_packed(folder):
    class Stream(IterableDataset):
        def __iter__(self):
            return map(two_views, files_in(folder))

    with Pair(Stream()) as pair:
        assert [pair.misses(), pair.misses()] == [COUNT, 0]
        assert pair.cached.stats.cache.packed == 2 * COUNT


def test_a_cache_too_small_for_packed_entries_keeps_what_it_has(folder, kept):
    with Pair(ImageFolder(folder, training()), kept, RAW // 30, shuffle=True) as pair:
        pair.misses()
        held = sorted(kept.rglob("*.pixels"))
        assert 0 < len(held) < COUNT
        assert [pair.misses(), pair.misses()] == [COUNT - len(held)] * 2
        assert sorted(kept.rglob("*.pixels")) == held


@pytest.mark.parametrize("fidelity", ["exact", "draft"])
def test_other_transforms_share_packed_entries(folder, kept, fidelity):
    with Pair(ImageFolder(folder, training()), kept, TIGHT) as pair:
        pair.misses()
    padded = v1.Compose([v1.RandomCrop(200, padding=30), v1.RandomVerticalFlip(), *NORMALIZE])
    for dataset in (ImageFolder(folder, validation()), ImageFolder(folder, padded)):
        with Pair(dataset, kept, TIGHT, fidelity) as pair:
            first, second = pair.misses(), pair.misses()
            assert second == 0 and (first == 0 or fidelity == "draft")


def test_each_kind_of_file_is_kept_in_a_form_that_suits_it(folder, kept):
    image, paths = picture(0, SIZE), files_in(folder)
    image.convert("L").save(paths[6])
    image.save(paths[1], subsampling=0)
    image.save(paths[2], subsampling=1, restart_marker_rows=1)
    image.save(paths[3], progressive=True)
    image.save(paths[4], "PNG")
    image.resize((30, 20)).save(paths[5])
    with Pair(ImageFolder(folder, training()), kept, TIGHT) as pair:
        assert [pair.misses(), pair.misses()] == [COUNT, 0]
    assert packed_share(store_in(kept)) == (COUNT - 3) / COUNT


def test_nothing_is_stored_or_lost_while_the_kernel_compiles(folder, kept, monkeypatch):
    def misses_meanwhile():
        with monkeypatch.context() as patch:
            for kind in ("jpeg", "packed jpeg"):
                patch.setitem(registry, kind, kernels.COMPILING)
            return pair.misses()

    with Pair(ImageFolder(folder, training()), kept, TIGHT) as pair:
        assert misses_meanwhile() == COUNT and pair.cached.stats.cache.size == 0
        assert [pair.misses(), misses_meanwhile(), pair.misses()] == [COUNT, COUNT, 0]


def test_a_damaged_entry_is_a_miss_and_is_mended(folder, kept):
    generator = random.Random(0)
    with Pair(Files(folder, two_views), kept, TIGHT) as pair:
        pair.misses()
        for extent in (900, 1400, 10**9):  # the notes, the packed header too, and all
            for path in kept.rglob("*.pixels"):
                content = bytearray(path.read_bytes())
                content[generator.randrange(16, min(extent, len(content)))] ^= 0x10
                path.write_bytes(content)
            assert [pair.misses(), pair.misses()] == [COUNT, 0]


def test_a_forged_entry_is_a_miss_or_any_pixels(folder, kept):
    """Its checksums are right."""

    def mutated(content):
        content = bytearray(content)
        for _ in range(generator.choice((0, 1, 3, 50))):
            content[generator.randrange(len(content))] = generator.choice((0, 1, 16, 127, 255))
        return bytes(content[: generator.choice((None, None, None, -1))])

    source = DataLoader(Files(folder, two_views), COUNT)
    generator, key = random.Random(0), notes.MAIN_KEYS[False]
    with prefetch.optimize(source, "cpu", cache=kept, cache_size=TIGHT) as loader:
        shapes = [view.shape for view in epoch(loader)[0]]
        cache, files = open_cache(kept, TIGHT), list(map(EncodedFile, files_in(folder)))
        good = [(load(cache, file, key), notes.notes_of(cache.find(file, key))) for file in files]
        for _ in range(20):
            for file, (body, found) in zip(files, good, strict=True):
                forged = found._replace(packed=mutated(found.packed)).pack()
                cache.save(file, key, np.frombuffer(mutated(body), np.uint8), forged)
            assert [view.shape for view in epoch(loader)[0]] == shapes
        assert loader.stats.cache.hits and loader.stats.cache.misses > COUNT


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that the process reads")
def test_a_patch_reads_only_its_bands(tmp_path, kept):
    (tmp_path / "class").mkdir()
    picture(0, (1000, 4000)).save(tmp_path / "class/0.jpg")
    read, figures = read_for_a_patch(tmp_path, cache=kept, cache_size="9MB")
    assert read < figures.size / 4 and figures.packed == 3
