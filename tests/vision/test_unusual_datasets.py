"""Datasets that share an image between threads, patch a library, or draw noise like an image."""

import functools
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch.vision import loading
from prefetch.vision.cache import EncodedFile
from prefetch.vision.images import jpeg
from prefetch.vision.record import patching
from prefetch.vision.session import Session
from prefetch.vision.tensors.normalization import Normalization
from tests.vision.images.support import assert_same, encode, exif, photo

TURNED = encode(photo(), exif=exif(6))


def routed():
    session = Session("exact")
    return patching.patched(loading.routes(session), session)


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
    with routed():
        image = opened().convert("RGB")
    for rotated in in_two_threads(monkeypatch, jpeg, "decode", lambda: image.rotate(5)):
        assert_same(rotated, opened().rotate(5))


def test_threads_share_a_tensor(monkeypatch):
    with routed():
        image = v1.ToTensor()(opened())
    for doubled in in_two_threads(monkeypatch, Normalization, "apply", lambda: image * 2):
        assert torch.equal(doubled, v1.ToTensor()(opened()) * 2)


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

    with routed():
        ours = run()
    assert torch.equal(ours, run())


def test_the_programs_own_patch_of_a_reader_still_runs(monkeypatch):
    original = Image.open
    upright = functools.wraps(original)(lambda file: ImageOps.exif_transpose(original(file)))
    monkeypatch.setattr(Image, "open", upright)
    with routed():
        ours = opened()
    assert_same(ours, opened())


@pytest.mark.parametrize("route", loading.routes(Session()), ids=lambda route: route.name)
def test_no_entry_point_of_a_library_is_taken_for_a_patch(route):
    pytest.importorskip(route.module)
    find = functools.partial(functools.reduce, getattr, route.name.split("."))
    original = find(sys.modules[route.module])
    with routed():
        assert find(sys.modules[route.module]) is not original
