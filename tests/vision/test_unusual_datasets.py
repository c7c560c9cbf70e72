"""Datasets that share an image between threads, patch a library, or draw noise like an image."""

import functools
import inspect
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from PIL.Image import fromarray
from PIL.ImageOps import autocontrast
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch.vision import loading, lookup
from prefetch.vision.cache import EncodedFile
from prefetch.vision.run import runner
from prefetch.vision.session import Session
from tests.vision.images.support import assert_same, encode, exif, is_lazy, optimized, photo

TURNED = encode(photo(), exif=exif(6))


def opened():
    return Image.open(io.BytesIO(TURNED))


def in_two_threads(monkeypatch, owner, name, work):
    """Both results. The threads meet in `owner.name`, unless a lock keeps them apart."""
    original, both = getattr(owner, name), threading.Barrier(2)

    def meet(*args):
        with suppress(threading.BrokenBarrierError):
            both.wait(0.2)
        return original(*args)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(owner, name, meet)
        return list(pool.map(lambda _: work(), range(2)))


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


@pytest.mark.parametrize("route", loading.routes(Session()), ids=lambda route: route.name)
def test_each_route_finds_its_function_and_comes_off(route):
    def function():
        found = functools.reduce(getattr, route.name.split("."), sys.modules[route.module])
        return getattr(found, "__code__", found)

    pytest.importorskip(route.module)
    original = function()
    with optimized():
        assert function() is not original
    assert function() is original
