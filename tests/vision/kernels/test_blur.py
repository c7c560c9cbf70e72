from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchvision.transforms.v2.functional import gaussian_blur

from prefetch.vision import kernels
from prefetch.vision.kernels import blur
from prefetch.vision.plan import BoxBlur, GaussianBlur, TorchBlur
from tests.compiled.support import fresh_kernels, ready
from tests.vision.kernels.support import assert_exact, expected, layouts, noise, photos

SIZES = (1, 1), (1, 2), (2, 1), (3, 3), (1, 31), (32, 32), (33, 33), (2, 4200), (300, 2), (96, 96)


def radii(rng):
    choices = [0, 1, 2, *rng.uniform(0, 2.5, 5), rng.uniform(0, 48), 48]
    return tuple(rng.choice(choices, 2).tolist())


def torch_blur(rng, height, width):
    sizes = (2 * int(rng.integers(min(side, 12))) + 1 for side in (width, height))
    return TorchBlur(
        tuple(sizes), tuple(rng.choice([*rng.uniform(0.1, 2, 4), 1e-3, 50], 2).tolist())
    )


def differences(pixels, operation, view=None):
    result = ready(TorchBlur)(pixels if view is None else view, operation)
    return result.astype(int) - expected(pixels, operation)


@pytest.mark.parametrize("kind", [GaussianBlur, BoxBlur])
def test_random_images_have_pillows_bits(build, kind):
    rng = np.random.default_rng(0)
    for height, width in (*SIZES, *rng.integers(1, 100, (60, 2))):
        for channels in 1, 3:
            assert_exact(noise(rng, channels, height, width), kind(radii(rng)))
        assert_exact(noise(rng, 1, height, width), kind((48.0, 48.0)))


@pytest.mark.parametrize("kind", [GaussianBlur, BoxBlur])
def test_many_small_radii(kind):
    """For a few radii in a hundred, 16 bits would round some sums the wrong way."""
    rng = np.random.default_rng(1)
    pixels = rng.integers(0, 256, (1, 64, 96), np.uint8)
    for x, y in rng.uniform(0, 2.5, (1000, 2)).tolist():
        assert_exact(pixels, kind((x, y)))


def test_every_layout(build):
    rng = np.random.default_rng(2)
    for pixels in noise(rng, 1, 9, 70), noise(rng, 3, 9, 70):
        gray = np.broadcast_to(pixels[:1], pixels.shape)
        for operation in GaussianBlur((0.8, 1.9)), BoxBlur((3.2, 0.4)):
            assert_exact(pixels, operation, layouts(pixels))
            assert_exact(gray, operation)
        operation = TorchBlur((9, 5), (1.5, 0.7))
        assert abs(differences(gray, operation)).max() <= 1
        for view in layouts(pixels):
            assert abs(differences(pixels, operation, view)).max() <= 1


def test_torch_blur_is_within_one_level_of_v1_and_v2(build):
    rng = np.random.default_rng(3)
    for height, width in (*SIZES, *rng.integers(1, 80, (30, 2))):
        pixels = noise(rng, rng.choice([1, 3]), height, width).copy()
        operation = torch_blur(rng, height, width)
        assert abs(differences(pixels, operation)).max() <= 1, operation
        v2 = (
            gaussian_blur(torch.from_numpy(pixels), operation.kernel_size, operation.sigma)
            .numpy()
            .astype(int)
        )
        assert abs(ready(TorchBlur)(pixels, operation) - v2).max() <= 1, operation


@pytest.mark.parametrize("size, sigma", [(1, 1.0), (23, 0.1), (23, 2.0), (97, 11.0), (97, 1e9)])
def test_torch_blur_keeps_every_flat_level(build, size, sigma):
    for level in range(256):
        pixels = np.full((1, 49, 49), level, np.uint8)
        assert (ready(TorchBlur)(pixels, TorchBlur((size, size), (sigma, sigma))) == level).all()


def test_torch_blur_is_mostly_equal_and_unbiased():
    pixels = np.random.default_rng(4).integers(0, 256, (3, 80, 80), np.uint8)
    for sigma in 0.3, 1.0, 2.0:
        errors = differences(pixels, TorchBlur((23, 23), (sigma, sigma)))
        assert errors.astype(bool).mean() < 0.02
        assert abs(errors.mean()) < 0.01


def test_real_photos():
    rng = np.random.default_rng(5)
    for index, pixels in enumerate(photos()):
        assert_exact(pixels, GaussianBlur((rng.uniform(0.1, 2),) * 2))
        assert_exact(pixels, BoxBlur(radii(rng)))
        if index % 4 == 0:
            assert abs(differences(pixels, torch_blur(rng, *pixels.shape[1:]))).max() <= 1


@pytest.mark.parametrize(
    "operation",
    [
        BoxBlur((49.0, 1.0)),
        BoxBlur((1.0, -1.0)),
        GaussianBlur((1.0, 1e30)),
        GaussianBlur((np.nan, 1.0)),
        TorchBlur((99, 3), (20.0, 1.0)),
        TorchBlur((3, 19), (1.0, 9.0)),
        TorchBlur((4, 3), (1.0, 1.0)),
        TorchBlur((3, 3), (1.0, 0.0)),
        TorchBlur((3, 3), (np.nan, 1.0)),
    ],
    ids=str,
)
def test_wide_or_wrong_blurs_are_left_to_the_reference(operation):
    assert ready(type(operation))(np.zeros((3, 9, 60), np.uint8), operation) is None


def test_the_probe_sees_how_pillow_rounds_a_gaussians_radius(monkeypatch):
    ready(GaussianBlur)
    (wrong,) = {blur._GAUSSIAN, blur._FUSED_GAUSSIAN} - {blur._gaussian_kind()}
    monkeypatch.setattr(blur, "_gaussian_kind", lambda: wrong)
    with fresh_kernels():
        assert "differs" in kernels.wait(GaussianBlur)[GaussianBlur]


def test_threads_do_not_share_memory():
    rng, kernel = np.random.default_rng(6), ready(GaussianBlur)
    cases = [(noise(rng, 3, 120, 130)[:, :, ::-1], GaussianBlur(radii(rng))) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: kernel(*case), cases))
    for case, result in zip(cases, results, strict=True):
        assert np.array_equal(result, expected(*case))
