"""Random programs that branch and reuse images: the plain bits, for a bounded number of pixels."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torchvision.transforms import functional

from prefetch.vision import kernels
from prefetch.vision.plan import reference, runner
from prefetch.vision.plan.image import later_pixels_of
from tests.vision.images.support import encode, optimized, photo

KEPT = photo(200, 160)  # an ordinary image, as a dataset keeps one
PHOTO = encode(KEPT)


def patch_of(draw, image):
    width, height = (draw.randint(1, max(side // 4, 1)) for side in image.size)
    left, top = draw.randint(0, image.width - width), draw.randint(0, image.height - height)
    return left, top, left + width, top + height


def padded(draw, image):
    mode = draw.choice(("constant", "edge", "reflect", "symmetric"))
    return functional.pad(image, draw.randint(0, 12), draw.randrange(256), mode)


# Each gives the result, and says whether Pillow reads all of the image for it.
STEPS = [
    lambda draw, image: (image.crop(patch_of(draw, image)), False),
    lambda draw, image: (image.resize((8, 8), draw.randrange(4), patch_of(draw, image)), False),
    lambda draw, image: (image.transform((9, 9), Image.AFFINE, (1, 0.1, 2, 0, 1, 3)), False),
    lambda draw, image: (image.resize((draw.randint(60, 200), draw.randint(60, 200))), True),
    lambda draw, image: (padded(draw, image), True),
    lambda draw, image: (image.transpose(draw.randrange(7)), True),
    lambda draw, image: (image.rotate(draw.uniform(1, 30)), True),
    lambda draw, image: (image.filter(ImageFilter.BoxBlur(1)), True),
    lambda draw, image: (ImageEnhance.Contrast(image).enhance(draw.random()), True),
    lambda draw, image: (ImageOps.invert(image), True),
]


def area(image):
    return image.width * image.height


def run_program(seed, consume):
    """Returns what `consume` gave for some images, and the pixels that Pillow has to touch."""
    draw = random.Random(seed)
    is_file = draw.random() < 0.6
    images = [Image.open(io.BytesIO(PHOTO)).convert("RGB") if is_file else KEPT]
    results, work, depth = [], area(images[0]) * is_file, draw.random()
    for _ in range(draw.randint(1, 25)):
        parent = images[-1] if draw.random() < depth else draw.choice(images)
        step = draw.choice(STEPS)
        for _ in range(draw.choice((1, 1, 1, 12))):
            image, reads_all = step(draw, parent)
            work += area(image) + (area(parent) if reads_all else area(parent) // 16)
            images.append(image)
            if draw.random() < 0.3:
                results.append(consume(draw, image))
                work += area(image)
    for image in draw.sample(images[1:], len(images) // 2):
        results.append(consume(draw, image))
        work += area(image)
    return results, work


def at_once(draw, image):
    draw.random()
    return np.asarray(image).transpose(2, 0, 1)


def at_once_or_later(draw, image):
    return np.asarray(image).transpose(2, 0, 1) if draw.random() < 0.5 else later_pixels_of(image)


@pytest.fixture
def computed(monkeypatch):
    """The pixels that operations have put out, and that were copied into or out of Pillow."""
    counts, apply, to_pixels, to_image = [], runner.apply, reference.to_pixels, reference.to_image

    def counting_apply(pixels, operations):
        size = pixels.shape[:0:-1]
        for operation in operations:
            size = operation.size_after(size)
            counts.append(0 if operation.is_view else size[0] * size[1])
        return apply(pixels, operations)

    def counting_to_image(pixels):
        counts.append(pixels[0].size * (len(pixels) == 3))  # It calls itself for each plane.
        return to_image(pixels)

    monkeypatch.setattr(runner, "apply", counting_apply)
    monkeypatch.setattr(reference, "to_image", counting_to_image)
    monkeypatch.setattr(reference, "to_pixels", lambda x: counts.append(area(x)) or to_pixels(x))
    return counts


@pytest.mark.parametrize(("has_kernels", "bound"), [(True, 1.3), (False, 2.5)])
def test_no_program_multiplies_the_work(computed, monkeypatch, has_kernels, bound):
    """Without kernels, each step between a view and the reference also copies its image."""
    if not has_kernels:
        monkeypatch.setattr(kernels, "find", lambda kind: kernels.COMPILING)
    counted = 0
    for seed in range(120):
        expected, work = run_program(seed, at_once)
        computed.clear()
        with optimized():
            found = [np.asarray(pixels) for pixels in run_program(seed, at_once_or_later)[0]]
        assert all(map(np.array_equal, found, expected)) and len(found) == len(expected), seed
        assert sum(computed) <= bound * work, seed
        counted += sum(computed) > 0
    assert counted > 60
