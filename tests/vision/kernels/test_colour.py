import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from prefetch.vision import kernels, plan
from prefetch.vision.kernels import colour
from tests.compiled.support import fresh_kernels, ready
from tests.vision.kernels.support import assert_exact, expected, layouts, noise, photos

BLENDS = plan.Brightness, plan.Contrast, plan.Saturation, plan.Sharpness
KINDS = (*BLENDS, plan.Hue, plan.ToGray, plan.Point, plan.Autocontrast, plan.Equalize)
SIZES = (1, 1), (1, 2), (2, 1), (3, 3), (1, 31), (32, 1), (3, 11), (2, 40), (40, 2), (7, 9), (8, 8)


def draw(rng, kind, channels):
    if kind in BLENDS:
        usual = rng.uniform(0, 2), round(rng.uniform(0, 2), 1)
        return kind(float(rng.choice([*usual, *usual, 0, 1, -rng.random(), 300, -9e5])))
    if kind is plan.Point:
        return kind(rng.bytes(256 * rng.choice([1, channels])))
    return kind(int(rng.integers(256))) if kind is plan.Hue else kind()


def channel_counts(kind):
    return (3,) if kind in (plan.Hue, plan.ToGray) else (3, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_random_images_have_pillows_bits(build, kind):
    rng = np.random.default_rng(0)
    for height, width in (*SIZES, *rng.integers(1, 90, (40, 2)), (260, 270)):
        for channels in channel_counts(kind):
            pixels = noise(rng, channels, height, width)
            if rng.random() < 0.5:  # A narrow range gives autocontrast and equalize work to do.
                pixels = pixels // np.uint8(rng.integers(2, 256)) + np.uint8(rng.integers(128))
            assert_exact(pixels, draw(rng, kind, channels))


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout(build, kind):
    rng = np.random.default_rng(1)
    for height, width in (2, 3), (9, 70):
        for channels in channel_counts(kind):
            pixels = noise(rng, channels, height, width)
            assert_exact(pixels, draw(rng, kind, channels), layouts(pixels))
        gray = np.broadcast_to(pixels[:1], (3, height, width))
        assert_exact(gray, draw(rng, kind, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_real_photos(kind):
    rng = np.random.default_rng(2)
    for pixels in photos():
        if len(pixels) in channel_counts(kind):
            assert_exact(pixels, draw(rng, kind, len(pixels)))


def test_hue_of_every_pair_of_channels():
    """The hue depends only on the differences between the channels, so this meets every one."""
    first, second = np.indices((256, 256), np.uint8)
    for third in np.zeros_like(first), np.full_like(first, 255):
        for turn in range(3):
            assert_exact(np.roll([first, second, third], turn, 0), plan.Hue(100 * turn))


@pytest.mark.skipif(not os.environ.get("PREFETCH_ALL_COLOURS"), reason="set PREFETCH_ALL_COLOURS=1")
@pytest.mark.parametrize(
    "operation",
    [
        *map(plan.Hue, (0, 1, 25, 128, 231)),
        *map(plan.Saturation, (0.3, 0.83719, 1.2, -0.7)),
        plan.Brightness(1.1),
        plan.Contrast(0.7),
        plan.ToGray(),
    ],
    ids=str,
)
def test_all_colours(operation):
    assert_exact(np.indices((256, 256, 256), np.uint8).reshape(3, 4096, 4096), operation)


@pytest.mark.parametrize("kind", BLENDS)
@pytest.mark.parametrize("factor", [1e7, -1e39, np.inf, np.nan])
def test_a_factor_that_could_overflow_is_left_to_pillow(kind, factor):
    assert ready(kind)(np.zeros((3, 9, 9), np.uint8), kind(factor)) is None


def test_an_operation_for_three_channels_declines_one():
    for operation in plan.Hue(3), plan.ToGray(), plan.Point(bytes(768)):
        assert ready(type(operation))(np.zeros((1, 9, 9), np.uint8), operation) is None


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("kind", [plan.Contrast, plan.Saturation, plan.Sharpness])
def test_a_blend_rounds_as_this_build_of_pillow_does(monkeypatch, kind, is_fused):
    def blend(base, image, factor):
        start = np.asarray(base, np.float64)
        product = (np.asarray(image) - start) * float(np.float32(factor))
        mixed = np.float32(start + (product if is_fused else np.float32(product)))
        return Image.fromarray(mixed.clip(0, 255).astype(np.uint8))

    monkeypatch.setattr(Image, "blend", blend)
    monkeypatch.setattr(colour, "_pillow_rounding", colour._pillow_rounding.__wrapped__)
    with fresh_kernels():
        assert_exact(noise(np.random.default_rng(3), 3, 50, 60), kind(1.1))
    wrong = colour.PILLOW if is_fused else colour.PILLOW_FUSED
    monkeypatch.setattr(colour, "_pillow_rounding", lambda: wrong)
    with fresh_kernels():
        assert "differs" in kernels.wait(kind)[kind]


def test_threads_do_not_share_memory():
    rng = np.random.default_rng(4)
    operations = [draw(rng, kind, 3) for kind in KINDS * 8]
    cases = [(noise(rng, 3, 120, 130)[:, :, ::-1], operation) for operation in operations]
    found = {kind: ready(kind) for kind in KINDS}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: found[type(case[1])](*case), cases))
    for case, result in zip(cases, results, strict=True):
        assert np.array_equal(result, expected(*case))
