"""The resize, the affine transform and the copy, against Pillow and NumPy."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL.Image import Resampling

from prefetch.vision.kernels import resize
from prefetch.vision.plan import Affine, Resize
from tests.compiled.support import ready
from tests.vision.kernels.support import assert_exact, expected, layouts, noise, photos

pytestmark = pytest.mark.usefixtures("build")
AFFINE_FILTERS = [Resampling.NEAREST, Resampling.BILINEAR, Resampling.BICUBIC]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def length(rng, most=200):
    return int(rng.integers(1, rng.choice([4, 20, most, most])))


def image(rng):
    width = length(rng)
    return noise(rng, rng.choice([1, 3]), min(length(rng), 100 * width), width)


def part(rng, size):
    return sorted(rng.choice(size + 1, 2, replace=False).tolist())


def random_resize(rng, pixels, filter):
    _, height, width = pixels.shape
    (x0, x1), (y0, y1) = part(rng, width), part(rng, height)
    box = [None, None, (x0, y0, x1, y1), (x0 + 0.3, y0 + 0.1, x1 - 0.2, y1)][rng.integers(4)]
    sizes = [(width, height), (x1 - x0, y1 - y0), *[(length(rng), length(rng))] * 6]
    size = sizes[rng.integers(8)][0], sizes[rng.integers(8)][1]
    (left, right), (top, bottom) = part(rng, size[0]), part(rng, size[1])
    window = (left, top, right, bottom) if rng.integers(2) else (0, 0, *size)
    return Resize(size, filter, box, window)


def random_affine(rng, pixels, filter):
    channels, height, width = pixels.shape
    cos, sin = math.cos(angle := rng.uniform(-3.2, 3.2)), math.sin(angle)
    x, y, amount = width / 2, height / 2, rng.uniform(-0.5, 0.5)
    matrices = [
        (cos, sin, x - cos * x - sin * y, -sin, cos, y + sin * x - cos * y),
        (1, amount, 0, 0, 1, 0),
        (1, 0, 0, amount, 1, 0),
        (1, 0, amount * width, 0, 1, 0),
        (1, 0, 0, 0, 1, round(amount * height)),
        (4 * amount, 0, x, 0, cos, y),
        tuple(rng.uniform(-2, 2, 6) * (1, 1, x, 1, 1, y)),
        tuple(rng.integers(-5, 15, 6) / 10),
    ]
    size = (width, height) if rng.integers(2) else (length(rng), length(rng))
    fill = tuple(rng.integers(0, 256, channels).tolist())
    return Affine(size, matrices[rng.integers(len(matrices))], filter, fill)


CASES = [
    *(pytest.param(random_resize, each, id=f"resize-{each.name}") for each in Resampling),
    *(pytest.param(random_affine, each, id=f"affine-{each.name}") for each in AFFINE_FILTERS),
]


@pytest.mark.parametrize(("draw", "filter"), CASES)
def test_random_sizes(rng, draw, filter):
    for _ in range(300):
        pixels = image(rng)
        assert_exact(pixels, draw(rng, pixels, filter))


@pytest.mark.parametrize(("draw", "filter"), CASES)
def test_every_layout(rng, draw, filter):
    for shape in [(3, 1, 1), (3, 21, 150), (1, 70, 67), (3, 90, 9)]:
        pixels = noise(rng, *shape)
        assert_exact(pixels, draw(rng, pixels, filter), layouts(pixels))
        for repeated in (pixels[:1], pixels[:, :1], pixels[:, :, :1]):
            assert_exact(np.broadcast_to(repeated, shape), draw(rng, pixels, filter))


@pytest.mark.parametrize(("draw", "filter"), CASES)
def test_real_photos(rng, draw, filter):
    for pixels in photos(40):
        assert_exact(pixels, draw(rng, pixels, filter))
        if draw is random_resize:
            assert_exact(pixels, Resize((224, 224), filter, None, (0, 0, 224, 224)))


@pytest.mark.parametrize("filter", list(Resampling))
def test_extreme_scales(rng, filter):
    for shape, size in [
        ((3, 30, 5000), (3, 40)),
        ((1, 2900, 30), (900, 2)),
        ((3, 2, 2), (700, 300)),
    ]:
        assert_exact(noise(rng, *shape), Resize(size, filter, None, (0, 0, *size)))


def test_a_box_of_the_results_size_is_a_crop(rng):
    for filter in Resampling:
        assert_exact(noise(rng, 3, 30, 30), Resize((9, 8), filter, (2, 3, 11, 11), (0, 0, 9, 8)))


def test_a_very_tall_image_is_right_or_declined(rng):
    pixels, operation = (
        noise(rng, 3, 900, 4),
        Resize((7, 50), Resampling.BICUBIC, None, (0, 0, 7, 50)),
    )
    result = ready(Resize)(pixels, operation)
    assert (
        np.array_equal(result, expected(pixels, operation)) if resize._PILLOW_13 else result is None
    )


def test_rows_below_the_window_do_not_matter(rng):
    pixels, operation = (
        noise(rng, 3, 200, 90),
        Resize((45, 100), Resampling.BILINEAR, None, (0, 0, 45, 50)),
    )
    wanted = expected(pixels, operation)
    pixels[:, 101:] ^= 255
    assert np.array_equal(ready(Resize)(pixels, operation), wanted)


@pytest.mark.parametrize(
    "operation",
    [
        Resize((5, 5), 2, (0, 0, 11, 10), (0, 0, 5, 5)),
        Resize((5, 5), 2, (4, 0, 3, math.nan), (0, 0, 5, 5)),
        Resize((5, 5), 2, None, (0, 0, 6, 5)),
        Resize((0, 5), 2, None, (0, 0, 0, 5)),
        Resize((5, 5), 10, None, (0, 0, 5, 5)),
        Affine((5, 5), (1, 0, 0, 0, 1, math.nan), 2, (0,)),
        Affine((5, 5), (1, 0, 0, 0, 1), 2, (0,)),
        Affine((5, 5), (1, 0, 0, 0, 1, 0), 1, (0,)),
        Affine((5, 5), (1, 0, 0, 0, 1, 0), 2, (256,)),
        Affine((5, 5), (1, 0, 0, 0, 1, 0), 2, (0, 0, 0)),
        Affine((5, 5), (1, 0.1, 65536, 0, 1, 0), 0, (0,)),
    ],
)
def test_unusual_arguments_are_left_to_the_reference(rng, operation):
    assert ready(type(operation))(noise(rng, 1, 10, 10), operation) is None


def test_threads_do_not_share_scratch_memory(rng):
    images = [noise(rng, 3, 200, 200) for _ in range(40)]
    operations = [
        draw(rng, each, 3)
        for draw, each in zip([random_resize, random_affine] * 20, images, strict=True)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_exact, images, operations))


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 3, 15), (3, 2, 64), (3, 3, 131), (1, 3, 70)])
def test_copy_between_all_layouts(rng, shape):
    copy, pixels = ready("copy"), rng.integers(0, 256, shape, np.uint8)
    for source in [*layouts(pixels), pixels[:1]]:
        for target in layouts(~pixels):
            frame = target if target.base is None else target.base
            around = frame.sum(dtype=int) - target.sum(dtype=int)
            copy(source, target)
            assert (target == source).all()
            assert frame.sum(dtype=int) - target.sum(dtype=int) == around


def test_copy_refuses_a_target_that_it_cannot_fill():
    copy, pixels = ready("copy"), np.zeros((3, 4, 5), np.uint8)
    with pytest.raises(ValueError, match="broadcast"):
        copy(pixels, np.zeros((3, 4, 4), np.uint8))
    with pytest.raises(ValueError, match="read-only"):
        copy(pixels, np.broadcast_to(pixels, pixels.shape))
    with pytest.raises(TypeError, match="uint8"):
        copy(pixels, pixels.astype(np.float32))
