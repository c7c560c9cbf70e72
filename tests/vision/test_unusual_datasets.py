"""Datasets that share images between threads, patch a library, or have unusual transforms."""

import copy
import functools
import inspect
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from PIL.Image import fromarray
from PIL.ImageOps import autocontrast
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import optimize
from prefetch.normalize import lookup
from prefetch.vision.cache import EncodedFile, open_cache
from prefetch.vision.floats.tensor import floats_of
from prefetch.vision.plan import runner
from tests.vision.datasets import Pictures, assert_equal, loader_of, pixels, seeded_epoch, usual
from tests.vision.images.support import assert_same, encode, exif, is_lazy, optimized, photo

TURNED = encode(photo(), exif=exif(6))


def opened():
    return Image.open(io.BytesIO(TURNED))


def in_two_threads(monkeypatch, owner, name, work):
    """Both results. The threads meet in `owner.name`, unless a lock keeps them apart."""
    original, both, reached = getattr(owner, name), threading.Barrier(2), threading.Event()

    def meet(*args):
        reached.set()
        with suppress(threading.BrokenBarrierError):
            both.wait(0.2)
        return original(*args)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(owner, name, meet)
        results = list(pool.map(lambda _: work(), range(2)))
    assert reached.is_set()
    return results


def test_threads_share_an_image(monkeypatch):
    with optimized():
        image = opened().convert("RGB")
        results = in_two_threads(monkeypatch, runner, "run", lambda: image.rotate(5))
    for rotated in results:
        assert_same(rotated, opened().rotate(5))


def test_threads_share_a_tensor(monkeypatch):
    with optimized():
        image = v1.ToTensor()(opened())
        results = in_two_threads(monkeypatch, lookup, "on_cpu", lambda: image.sqrt())
    for result in results:
        assert torch.equal(result, v1.ToTensor()(opened()).sqrt())


def test_threads_share_an_unread_file(monkeypatch, tmp_path):
    (tmp_path / "a").write_bytes(TURNED)
    file = EncodedFile(tmp_path / "a")
    first, second = in_two_threads(monkeypatch, EncodedFile, "_read", lambda: file.data)
    assert first == second == TURNED and first is second


@pytest.mark.parametrize(
    "source",
    [
        lambda: ImageOps.exif_transpose(opened()),
        lambda: torch.from_numpy(np.stack([photo()] * 2)).permute(0, 3, 1, 2),
    ],
    ids=["turned photo", "video"],
)
def test_noise_lands_on_the_same_pixels(source):
    def run():
        torch.manual_seed(0)
        steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.GaussianNoise()]
        return v2.Compose(steps)(source())

    with optimized():
        ours = run()
    assert torch.equal(ours, run())


class StaticCall:
    @staticmethod
    def __call__(image):
        return image


class SettingsAsAttributes(dict):
    __getattr__ = dict.__getitem__

    def __call__(self, image):
        return image


@pytest.mark.parametrize("step", [StaticCall, SettingsAsAttributes])
def test_timing_a_step_does_not_break_it(step):
    loader = loader_of(Pictures(usual(step())))
    assert_equal(seeded_epoch(ours := optimize(loader, "cpu")), seeded_epoch(loader))
    assert "ToTensor" in ours.stats.sample_times


@pytest.mark.parametrize("step", [v1.Resize, v1.CenterCrop, v1.RandomResizedCrop])
@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_a_size_of_numpy_integers(step, dtype):
    def run():
        torch.manual_seed(0)
        return step((dtype(30), dtype(40)))(opened().convert("RGB"))

    with optimized():
        ours = run()
        assert is_lazy(ours) and [*map(type, ours.size)] == [int, int]
    assert_same(ours, run())


@pytest.mark.parametrize("kind", [ImageFilter.GaussianBlur, ImageFilter.BoxBlur])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("is_pair", [False, True])
def test_a_blur_radius_of_numpy_numbers(kind, dtype, is_pair):
    def run():
        radius = (dtype(1.7), dtype(2.3)) if is_pair else dtype(1.7)
        try:
            return opened().convert("RGB").filter(kind(radius)).tobytes()
        except ValueError as error:  # Pillow refuses a single NumPy number.
            return str(error)

    with optimized():
        ours = run()
    assert ours == run()


class CornerCrop(v1.RandomResizedCrop):
    @staticmethod
    def get_params(image, scale, ratio):
        return 0, 0, 20, 30


class FixedJitter(v1.ColorJitter):
    @staticmethod
    def get_params(*ranges):
        return torch.arange(4), 0.5, 1.5, 0.5, 0.25


@pytest.mark.parametrize("step", [CornerCrop(16), FixedJitter(0.4, 0.4, 0.4, 0.1)])
def test_a_subclass_may_draw_its_own_parameters(step):
    with optimized():
        ours = step(opened().convert("RGB"))
    assert_same(ours, step(opened().convert("RGB")))


def test_a_loaded_image_with_a_transparent_colour_is_left_to_pillow():
    image = photo()
    image.info["transparency"] = (1, 2, 3)
    step = v1.ColorJitter(saturation=(0.5, 0.5))
    with optimized():
        ours = step(image)
    assert_same(ours, step(image))


def test_to_tensor_refuses_a_mirrored_array_as_it_does_without_us():
    with optimized(), pytest.raises(ValueError, match="negative"):
        v1.ToTensor()(pixels(0)[..., ::-1])


def test_a_deep_copy_of_a_tensor_has_its_attributes():
    with optimized():
        image = v1.ToTensor()(opened())
        image.labels = [3]
        assert floats_of(image)
        labels = copy.deepcopy(image).labels
    assert labels == [3] and labels is not image.labels


def test_an_albumentations_target_may_have_any_name():
    albumentations = pytest.importorskip("albumentations")
    transform = albumentations.Compose(
        [albumentations.VerticalFlip(p=1)], additional_targets={"original": "image"}
    )
    with optimized():
        result = transform(image=pixels(0), original=pixels(1))
    assert np.array_equal(result["original"], pixels(1)[::-1])


def webp_saved_in_this_batch(folder):
    photo().save(file := io.BytesIO(), "WEBP")
    return Image.open(file).convert("RGB")


def webp_loaded_after_its_file_is_closed(folder):
    with open(folder / "a.webp", "rb") as file:
        image = Image.open(file)
    return image.convert("RGB")


@pytest.mark.parametrize("read", [webp_saved_in_this_batch, webp_loaded_after_its_file_is_closed])
def test_a_webp_that_the_cache_leaves_to_pillow(read, tmp_path):
    photo().save(tmp_path / "a.webp")
    with optimized(cache=open_cache(tmp_path / "cache", None)):
        ours = read(tmp_path)
    assert_same(ours, read(tmp_path))


def test_the_programs_own_patch_of_a_reader_still_runs(monkeypatch):
    original = Image.open
    upright = functools.wraps(original)(lambda file: ImageOps.exif_transpose(original(file)))
    monkeypatch.setattr(Image, "open", upright)
    with optimized():
        ours = opened()
    assert_same(ours, opened())


def test_patched_functions_stay_the_same_objects():
    cv2 = pytest.importorskip("cv2")
    functions = [v1.functional.hflip, v1.functional.to_tensor, Image.open, cv2.imread, open]
    with optimized():
        saved = pickle.dumps([*functions, cv2.imread, open])
        assert inspect.signature(Image.open).parameters.keys() == {"fp", "mode", "formats"}
        assert pickle.loads(saved)[:3] == functions[:3]
    assert pickle.loads(saved) == [*functions, cv2.imread, open]


def test_a_function_that_was_imported_by_name_is_patched():
    solarize = ImageOps.solarize
    with optimized():
        assert is_lazy(autocontrast(solarize(fromarray(np.asarray(photo())))))
