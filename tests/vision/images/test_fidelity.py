"""The bounds that each fidelity promises, and the geometry of what travels with an image."""

import io
import random

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image, ImageDraw, ImageOps
from timm.data import create_transform
from torchvision import tv_tensors
from torchvision.transforms import v2

from prefetch.vision.images import resize
from tests.vision.images.support import (
    FIDELITIES,
    difference,
    encode,
    exif,
    optimized,
    photo,
)

PHOTOS = [encode(photo(90 + 23 * (seed % 7), 210 - 19 * seed, seed)) for seed in range(9)]
LARGE = encode(photo(1031, 773, grain=2), quality=90)


def outputs(transform, files=PHOTOS, repeats=4):
    """The pixels, and the state that the RNG is left in."""
    torch.manual_seed(0)
    random.seed(0)
    images = [Image.open(io.BytesIO(data)).convert("RGB") for data in files * repeats]
    return [np.asarray(transform(image)) for image in images], torch.get_rng_state()


def pipelines(interpolation):
    filter = T.InterpolationMode(interpolation)
    for library in (T, v2):
        crop = library.RandomResizedCrop(56, interpolation=filter)
        yield library.Compose([crop, library.RandomHorizontalFlip()])
        yield library.Compose([library.Resize(64, filter), library.CenterCrop(48)])
        yield library.Compose([library.Resize(200, filter), library.RandomCrop(190, padding=4)])
    for is_training in (True, False):
        steps = create_transform(56, is_training, interpolation=interpolation, color_jitter=None)
        yield T.Compose(steps.transforms[:2])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
@pytest.mark.parametrize("fidelity", ["exact", "close"])
def test_pixels_are_within_the_bounds(fidelity, interpolation):
    is_fast = fidelity == "close" and interpolation in ("bilinear", "bicubic")
    for pipeline in pipelines(interpolation):
        plain, plain_state = outputs(pipeline, repeats=2)
        with optimized(fidelity) as report:
            ours, state = outputs(pipeline, repeats=2)
        errors = difference(
            np.concatenate([*map(np.ravel, ours)]), np.concatenate([*map(np.ravel, plain)])
        )
        assert torch.equal(state, plain_state)
        assert bool(report.paths["resize", True, "torch"]) == (is_fast and resize._HAS_KERNELS)
        assert errors.mean() <= (0.1 if is_fast else 0)
        assert errors.max() <= 1 or interpolation == "bicubic"


def test_a_centre_crop_is_the_centre_of_the_whole_resize():
    """Also where a size hardly changes, which torch could take for no resize."""
    image = photo(101, 64)
    for width in (7, 50, 98, 99, 100, 101, 102, 103, 300):
        for height in (5, 62, 63, 64, 65, 130):
            for margin in (1, 2):
                box = (margin, margin, width - margin, height - margin)
                with optimized():
                    ours = image.resize((width, height), Image.BILINEAR).crop(box)
                plain = image.resize((width, height), Image.BILINEAR).crop(box)
                assert difference(ours, plain).max() <= 1


@pytest.mark.parametrize(
    "options", [{}, {"scale": (0.9, 1)}, {"ratio": (1, 1)}, {"ratio": [2, 3.5]}]
)
def test_random_resized_crop_draws_the_same_boxes(options):
    step = T.RandomResizedCrop(8, **options)
    sizes = [(375, 500), (4000, 3000), (1, 1), (2, 90), (90, 2)]
    arrays = [np.zeros((*size, 3), np.uint8) for size in sizes]

    def boxes():
        torch.manual_seed(0)
        images = [Image.fromarray(array) for array in arrays] * 100
        return [step.get_params(image, step.scale, step.ratio) for image in images]

    with optimized():
        ours = boxes()
    assert ours == boxes()


def test_draft_decodes_less_but_never_less_than_the_resize_puts_out(monkeypatch):
    resizes, original = [], resize.resize_with_torch
    monkeypatch.setattr(resize, "_HAS_KERNELS", True)
    monkeypatch.setattr(
        resize,
        "resize_with_torch",
        lambda *args: resizes.append(args[1:3]) or original(*args),
    )
    pipelines = [T.RandomResizedCrop(side) for side in (20, 64, 130, 160)]
    pipelines += [T.Resize(side) for side in (96, 97, 193, 194, 386, 387, (20, 600))]
    for pipeline in pipelines:
        plain, _ = outputs(pipeline, [LARGE], 3)
        with optimized("draft"):
            ours, _ = outputs(pipeline, [LARGE], 3)
        assert np.mean([difference(*pair).mean() for pair in zip(ours, plain, strict=True)]) < 2
    assert all(source[0] >= size[0] and source[1] >= size[1] for source, size in resizes)
    assert [source[1] for source, _ in resizes[-21::3]] == [97, 193, 193, 387, 387, 773, 773]


def test_draft_follows_exif_rotation():
    data = encode(photo(1031, 773, grain=2), exif=exif(6))
    pipeline = T.Compose([ImageOps.exif_transpose, T.RandomResizedCrop((30, 50))])
    plain, _ = outputs(pipeline, [data])
    with optimized("draft"):
        ours, _ = outputs(pipeline, [data])
    assert 0.1 < difference(ours, plain).mean() < 2


def test_the_cache_serves_draft_crops_from_the_second_epoch_and_never_too_small(write, cache):
    path = write(LARGE)

    def crops(side, each, count):
        torch.manual_seed(0)
        step = T.RandomResizedCrop(side, scale=(0.12, 1))
        with optimized("draft", each) as report:
            pixels = [np.asarray(step(Image.open(path))) for _ in range(count)]
        return pixels, report.counts

    for side in (100, 400):
        pixels, counts = crops(side, cache, 12)
        assert (counts["cache misses"], counts["cache hits"]) == (1, 11)
        assert np.array_equal(pixels, crops(side, None, 12)[0])


@pytest.mark.parametrize("fidelity", FIDELITIES)
@pytest.mark.parametrize("mode", ["L", "P"])
def test_masks_and_boxes_stay_on_their_object(fidelity, mode, write, any_cache):
    corners = (200, 160, 439, 319)
    picture, mask = Image.new("RGB", (640, 480)), Image.new(mode, (640, 480))
    ImageDraw.Draw(picture).rectangle(corners, "white")
    mask.paste(7, (200, 160, 440, 320))
    if mode == "P":
        mask.putpalette(bytes(range(48)))
    paths = write(encode(picture, quality=95)), write(encode(mask, "PNG"), "mask.png")
    pipeline = v2.Compose(
        [
            v2.RandomResizedCrop(40, (0.5, 1)),
            v2.RandomHorizontalFlip(),
            v2.Pad(3),
            v2.CenterCrop(42),
        ]
    )

    def sample(seed):
        torch.manual_seed(seed)
        boxes = tv_tensors.BoundingBoxes([corners], format="XYXY", canvas_size=(480, 640))
        image, labels = (Image.open(path) for path in paths)
        small = labels.resize((50, 40), Image.NEAREST), labels.resize((50, 40), Image.BILINEAR)
        return *pipeline(image, tv_tensors.Mask(labels), boxes), *map(np.asarray, small)

    for seed in range(4):
        with optimized(fidelity, any_cache):
            image, *ours = sample(seed)
        plain_image, *plain = sample(seed)
        assert all(np.array_equal(*pair) for pair in zip(ours, plain, strict=True))
        # An edge that moved by half a pixel would differ by 128.
        assert difference(image, plain_image).max() <= (128 if fidelity == "draft" else 1)
