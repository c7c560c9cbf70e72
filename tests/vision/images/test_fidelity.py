"""The bounds that each fidelity promises, and the geometry of what travels with an image."""

import io
import random

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image, ImageDraw, ImageOps
from torchvision import tv_tensors
from torchvision.transforms import v2

from prefetch.vision.formats import jpeg
from prefetch.vision.patches import torchvision
from tests.vision.images.support import (
    FIDELITIES,
    difference,
    encode,
    exif,
    is_lazy,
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
    from timm.data import create_transform

    filter = T.InterpolationMode(interpolation)
    for library in (T, v2):
        crop = library.RandomResizedCrop(56, interpolation=filter)
        yield library.Compose([crop, library.RandomHorizontalFlip()])
        yield library.Compose([library.Resize(64, filter), library.CenterCrop(48)])
        yield library.Compose([library.Resize(200, filter), library.RandomCrop(190, padding=4)])
    for is_training in (True, False):
        steps = create_transform(56, is_training, interpolation=interpolation, color_jitter=None)
        yield T.Compose(steps.transforms[:2])


@pytest.mark.parametrize(
    ("fidelity", "interpolation"),
    [
        *(("exact", name) for name in ("bilinear", "bicubic", "lanczos", "nearest")),
        ("close", "bicubic"),
    ],
)
def test_resizes_have_pillows_bits(fidelity, interpolation):
    for pipeline in pipelines(interpolation):
        plain, plain_state = outputs(pipeline, repeats=2)
        with optimized(fidelity) as report:
            ours, state = outputs(pipeline, repeats=2)
        assert any(key[:2] == ("resize", True) for key in report.paths)
        assert torch.equal(state, plain_state)
        assert all(np.array_equal(*pair) for pair in zip(ours, plain, strict=True))


def test_a_plan_reads_nothing_outside_the_box_that_it_has_decoded(monkeypatch):
    pytest.importorskip("simplejpeg")
    decode, shares = jpeg.Jpeg.decode, []

    def decode_and_spoil(decoder, box, scale):
        left, top, right, bottom = box
        pixels, _ = decode(decoder, (0, 0, *decoder.size), scale)
        spoiled = pixels ^ 128
        spoiled[:, top:bottom, left:right] = pixels[:, top:bottom, left:right]
        shares.append((right - left) * (bottom - top) / pixels[0].size)
        return spoiled, box

    def random_steps(image):
        for _ in range(random.randint(1, 4)):
            width, height = image.size
            left, top = random.randrange(width), random.randrange(height)
            box = left, top, random.randint(left + 1, width), random.randint(top + 1, height)
            size, filter = (random.randint(1, 200), random.randint(1, 200)), random.randrange(6)
            match random.randrange(6):
                case 0:
                    image = image.transpose(random.randrange(7))
                case 1:
                    image = image.resize(size, filter, random.choice((None, box)))
                case 2:
                    image = ImageOps.invert(image)
                case _:
                    image = image.crop(box)
        return image.crop((image.width // 3, image.height // 3, *image.size))

    monkeypatch.setattr(jpeg.Jpeg, "decode", decode_and_spoil)
    plain, _ = outputs(random_steps, repeats=40)
    with optimized():
        ours, _ = outputs(random_steps, repeats=40)
    assert all(np.array_equal(*pair) for pair in zip(ours, plain, strict=True))
    assert np.median(shares) < 0.5


@pytest.mark.parametrize("library", [T, v2])
def test_only_close_may_change_torchvisions_blur(library):
    pytest.importorskip("numba")
    step = library.GaussianBlur((9, 23))
    plain, _ = outputs(step, repeats=1)
    for fidelity, levels in (("exact", 0), ("close", 1)):
        with optimized(fidelity) as report:
            ours, _ = outputs(step, repeats=1)
        assert max(difference(*pair).max() for pair in zip(ours, plain, strict=True)) <= levels
        assert bool(report.paths["kernels", True, ""]) == bool(levels)


def test_a_shortcut_that_differs_from_torchvision_is_not_used():
    calls = []

    @torchvision._probed(lambda: [(1,), (2,)])
    def shortcut(original, count):
        calls.append(count)
        return torch.rand(count).tolist()[0]

    def same(count):
        return torch.rand(count).tolist()[0]

    def draws_more(count):
        return torch.rand(1 if count == 1 else 3).tolist()[0]

    for original, expected_calls in ((same, [1, 2, 5]), (draws_more, [1, 2])):
        calls.clear(), torch.manual_seed(0)
        with optimized() as report:
            ours = shortcut(original, 5), torch.rand(1)
        torch.manual_seed(0)
        assert ours == (original(5), torch.rand(1)) and calls == expected_calls
    assert any("draws_more" in reason for _, _, reason in report.paths)


def test_torchvisions_own_steps_pass_their_probes():
    steps = [
        step
        for library in (T, v2)
        for step in (
            library.RandomResizedCrop(20),
            library.ColorJitter(0.4, 0.4, 0.4, 0.1),
            library.Resize(30),
            library.CenterCrop(20),
            library.RandomHorizontalFlip(),
            library.RandomApply([library.RandomGrayscale()], 1),
            library.Grayscale(3),
            library.Pad(2),
        )
    ]
    with optimized() as report:
        image = T.functional.adjust_hue(T.Compose(steps)(Image.open(io.BytesIO(PHOTOS[0]))), 0.1)
        assert is_lazy(image) and not report.paths


@pytest.mark.parametrize(
    "options", [{}, {"scale": (0.9, 1)}, {"ratio": (1, 1)}, {"ratio": [2, 3.5]}]
)
@pytest.mark.parametrize("library", [T, v2])
def test_random_resized_crop_draws_the_same_boxes(library, options):
    step = library.RandomResizedCrop(8, **options)
    arrays = [np.asarray(photo(*size)) for size in [(75, 100), (8, 8), (1, 1), (2, 90), (90, 2)]]

    def boxes():
        torch.manual_seed(0)
        images = [Image.fromarray(array) for array in arrays] * 100
        return [step(image).tobytes() for image in images]

    with optimized():
        ours = boxes()
    assert ours == boxes()


def test_draft_decodes_less_but_never_less_than_the_resize_puts_out(monkeypatch):
    pytest.importorskip("simplejpeg")
    scales, decode = [], jpeg.Jpeg.decode
    monkeypatch.setattr(jpeg.Jpeg, "decode", lambda *args: scales.append(args[-1]) or decode(*args))
    pipelines = [T.RandomResizedCrop(side) for side in (20, 64, 130, 160)]
    pipelines += [T.Resize(side) for side in (96, 97, 193, 194, 386, 387, (20, 600))]
    for pipeline in pipelines:
        plain, _ = outputs(pipeline, [LARGE], 3)
        with optimized("draft"):
            ours, _ = outputs(pipeline, [LARGE], 3)
        assert np.mean([difference(*pair).mean() for pair in zip(ours, plain, strict=True)]) < 2
    assert scales[-21::3] == [8, 4, 4, 2, 2, 1, 1]


def test_draft_follows_exif_rotation():
    pytest.importorskip("simplejpeg")
    data = encode(photo(1031, 773, grain=2), exif=exif(6))
    pipeline = T.Compose([ImageOps.exif_transpose, T.RandomResizedCrop((30, 50))])
    plain, _ = outputs(pipeline, [data])
    with optimized("draft"):
        ours, _ = outputs(pipeline, [data])
    assert 0.1 < difference(ours, plain).mean() < 2


def test_the_cache_serves_draft_crops_from_the_second_epoch_and_never_too_small(write, cache):
    pytest.importorskip("simplejpeg")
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
        assert difference(image, plain_image).max() <= (64 if fidelity == "draft" else 0)


def test_draft_leaves_a_nearest_neighbour_resize_of_a_jpeg_exact():
    step = T.Resize(50, T.InterpolationMode.NEAREST)
    with optimized("draft"):
        (ours,), _ = outputs(step, [LARGE], repeats=1)
    assert np.array_equal(ours, outputs(step, [LARGE], repeats=1)[0][0])
