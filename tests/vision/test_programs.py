"""Random programs of Pillow, torchvision and tensor operations: the plain loader's bits, types and
errors. PREFETCH_PROGRAMS sets how many run, and PREFETCH_PHOTOS adds real photos."""

import io
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from prefetch import optimize, to_cpu
from tests.vision.chains import random_tensor_chain
from tests.vision.images.support import odd_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROGRAMS = int(os.getenv("PREFETCH_PROGRAMS", 400))
FILTERS = [v1.InterpolationMode(name) for name in ("nearest", "bilinear", "bicubic")]


def side(draw):
    return draw.choice((draw.randint(1, 9), draw.randint(10, 130), draw.randint(60, 130)))


def factor(draw):
    return draw.choice((0, 1, 1.0, -0.3, draw.uniform(0, 2), draw.uniform(0, 2)))


def colour(draw):
    return draw.choice((None, 0, 77, (1, 2, 3), (9,), "red", 300, 2.5))


def box(draw, image):
    left, top = (draw.uniform(-3, length) for length in image.size)
    return left, top, left + side(draw) - 2, top + side(draw)


def box_inside(draw, image):
    left, top = (draw.uniform(0, length / 2) for length in image.size)
    return left, top, draw.uniform(left, image.width), draw.uniform(top, image.height)


def painted(draw, image):
    ImageDraw.Draw(image).line((0, 0, 30, 20), "white")
    return image


def recompressed(draw, image):
    image.save(file := io.BytesIO(), draw.choice(("JPEG", "PNG")))
    return Image.open(file)


def enhanced(draw, image):
    kinds = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
    return draw.choice((*kinds, ImageEnhance.Sharpness))(image).enhance(factor(draw))


def sheared(draw, image):
    matrix = [draw.choice((level, level + draw.uniform(-0.4, 0.4))) for level in (1, 0, 3, 0, 1, 0)]
    size = draw.choice((image.size, (side(draw), side(draw))))
    return image.transform(size, Image.AFFINE, matrix, draw.randrange(4), fillcolor=colour(draw))


def blurred(draw, image):
    radius = draw.choice((0, 2, draw.uniform(0.1, 3), (0.5, draw.uniform(0, 9)), 200))
    return image.filter(draw.choice((ImageFilter.GaussianBlur, ImageFilter.BoxBlur))(radius))


PILLOW_STEPS = [
    painted,
    recompressed,
    *(enhanced, sheared, blurred) * 2,
    lambda draw, image: image.crop(box(draw, image)),
    lambda draw, image: image.crop(box_inside(draw, image)),
    lambda draw, image: image.transpose(draw.randrange(7)),
    lambda draw, image: image.resize((side(draw), side(draw)), draw.randrange(7)),
    lambda draw, image: image.resize((side(draw), 20), draw.randrange(6), box_inside(draw, image)),
    lambda draw, image: image.convert(draw.choice(("RGB", "RGB", "L", "L", "RGBA", "HSV"))),
    lambda draw, image: image.rotate(
        draw.choice((90, draw.uniform(-40, 40))),
        draw.choice((0, 2, 3)),
        draw.random() < 0.3,
        fillcolor=colour(draw),
    ),
    lambda draw, image: image.filter(ImageFilter.SHARPEN),
    lambda draw, image: image.point(draw.choice((lambda x: x // 2, lambda x: 1.5 * x))),
    lambda draw, image: image.point(list(draw.randbytes(256 * len(image.getbands())))),
    lambda draw, image: ImageOps.solarize(image, draw.randrange(257)),
    lambda draw, image: ImageOps.posterize(image, draw.randint(1, 8)),
    lambda draw, image: ImageOps.autocontrast(image, *draw.choice(((), (), (5,)))),
    lambda draw, image: ImageOps.fit(image, (side(draw), side(draw))),
    lambda draw, image: draw.choice((ImageOps.invert, ImageOps.equalize, ImageOps.mirror))(image),
    lambda draw, image: ImageOps.exif_transpose(image),
    lambda draw, image: ImageOps.expand(
        image, draw.choice((2, (0, 1, 5, 0), -1)), colour(draw) or 0
    ),
    lambda draw, image: Image.fromarray(np.array(image)),
    lambda draw, image: Image.blend(image, ImageOps.flip(image), draw.random()),
    lambda draw, image: image.copy() if type(image) is Image.Image else ImageOps.flip(image),
]


def torchvision_step(draw):
    library, filter = draw.choice((v1, v2)), draw.choice(FILTERS)
    fill = draw.choice((0, 9, (9,), (1, 2, 3), 7.5))
    if library is v2 and draw.random() < 0.5:
        fill = {Image.Image: 127, tv_tensors.Image: 0.5, tv_tensors.Mask: 255}
    padding = draw.choice((2, [1, 3], (0, 1, 2, 3), [4], -1))
    mode = draw.choice(("constant", "constant", "edge", "reflect", "symmetric"))
    choices = [
        lambda: library.RandomResizedCrop(side(draw), interpolation=filter),
        lambda: library.Resize(side(draw), filter),
        lambda: library.CenterCrop((side(draw), side(draw))),
        lambda: library.RandomCrop(draw.randint(1, 20), padding, fill=fill, padding_mode=mode),
        lambda: library.Pad(padding, fill, mode),
        lambda: library.RandomHorizontalFlip(),
        lambda: library.RandomVerticalFlip(),
        lambda: library.ColorJitter(*(draw.choice((0, 0.4)) for _ in range(4))),
        lambda: library.RandomApply([library.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        lambda: library.RandomGrayscale(0.8),
        lambda: library.GaussianBlur(5),
        lambda: library.RandomRotation(30, filter, fill=fill),
        lambda: library.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 9, filter, fill),
        lambda: library.RandAugment(interpolation=filter),
        lambda: library.TrivialAugmentWide(),
        lambda: library.RandomAdjustSharpness(2, 1),
        lambda: v2.RandomZoomOut(fill, (1, 2), 1),
    ]
    return draw.choice(choices)()


def to_tensor(draw):
    floats = v2.ToDtype(torch.float32, scale=True)
    starts = [v1.ToTensor()], [v2.ToImage(), floats], [v1.PILToTensor()], [v2.ToImage()]
    return draw.choice((v1, v2)).Compose(draw.choice((*starts, *starts[:2])))


class Programs:
    """Sample n is the result of program n: a few views of one file, or the step that failed."""

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return PROGRAMS

    def __getitem__(self, number):
        draw, steps = random.Random(number), []
        try:
            image = Image.open(draw.choice(self.paths))
            chance = 0.7 if image.mode in ("RGB", "L") else 0.4
            image = image.convert("RGB") if draw.random() < chance else image
            image = self.augment(image, draw, steps, draw.choice((0, 0, 1)))
            views = [self.view(image, draw, steps) for _ in range(draw.choice((1, 1, 3)))]
        except Exception as error:
            return number, steps, type(error).__name__
        return number, steps, views, torch.rand(())

    def augment(self, image, draw, steps, count):
        for _ in range(count):
            if draw.random() < 0.5 and isinstance(image, Image.Image):
                image = draw.choice(PILLOW_STEPS)(draw, image)
            else:
                image = torchvision_step(draw)(image)
            kind = type(image).__name__ if isinstance(image, Image.Image) else ""
            steps.append(f"{kind} {getattr(image, 'mode', '') if kind else tuple(image.shape)}")
        return image

    def view(self, image, draw, steps):
        image = self.augment(image, draw, steps, draw.randint(1, 4))
        if draw.random() < 0.2:
            return image
        image = self.augment(to_tensor(draw)(image), draw, steps, draw.choice((0, 0, 1)))
        if image.is_floating_point() and draw.random() < 0.7:
            return random_tensor_chain(image, draw.random())[-1]
        return image


def comparable(value):
    if isinstance(value, list | tuple):
        return [comparable(part) for part in value]
    if isinstance(value, Image.Image):
        return type(value), value.mode, value.size, value.info, value.tobytes(), value.getpalette()
    if isinstance(value, torch.Tensor):
        data = (
            value.as_subclass(torch.Tensor).flatten().clone(memory_format=torch.contiguous_format)
        )
        return type(value), value.dtype, value.shape, data.view(torch.uint8).numpy().tobytes()
    return value


def results(loader):
    torch.manual_seed(0)
    return [comparable(to_cpu(sample)) for sample in loader]


def test_random_programs(tmp_path, monkeypatch):
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    monkeypatch.setattr("prefetch.vision.formats.png._MIN_BYTES", 0)
    files = odd_files()
    names = [*files, *["420", "444", "gray", "progressive", "exif-6", "png"] * 8]
    names += ["png-palette", "png-palette-alpha", "png-alpha", "png-colour-key"] * 5
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    paths = [tmp_path / name for name in names]
    if photos := os.getenv("PREFETCH_PHOTOS"):
        paths += sorted(Path(photos).rglob("*.jpg"))[:100]
    loader = DataLoader(Programs(paths), batch_size=None, collate_fn=lambda sample: sample)
    expected = results(loader)
    assert sum(len(sample) == 4 for sample in expected) > PROGRAMS / 2
    cached = optimize(loader, "cpu", cache=True)
    for ours in (optimize(loader, "cpu"), cached, cached):
        different = [a[:2] for a, b in zip(results(ours), expected, strict=True) if a != b]
        assert different == []
        assert ours.stats.paths["decode"].startswith("on")
    assert cached.stats.cache.hits > PROGRAMS / 2
