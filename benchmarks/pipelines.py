"""Whole datasets, as people write them for each reader, and the speed-up that each should get."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from benchmarks import recipes
from benchmarks.photos import BATCH, MEAN, STD, TO_FLOATS, TRAINING, VALIDATION, photo_folder
from prefetch.cli.recipes import beginner, multi_crop

PAIRS, IGNORED = 16, 255


def photos(length=None, transform=None, **options):
    dataset = ImageFolder(photo_folder()[0], transform, **options)
    if length:
        dataset.samples = [dataset.samples[i * len(dataset) // length] for i in range(length)]
    return dataset


def by_pillow(make_transform):
    return lambda scratch, length: photos(length, make_transform())


def tensors(scratch, length):
    """What torchvision's manual recommends."""
    steps = v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, True)
    transform = v2.Compose([*steps, v2.Normalize(MEAN, STD)])
    return photos(length, transform, loader=lambda path: decode_image(path, "RGB"))


class HuggingFace:
    """`datasets` with `set_transform` and the default `ViTImageProcessor`."""

    def __init__(self, scratch, length):
        import datasets
        from transformers import ViTImageProcessor

        def process(batch):
            images = [image.convert("RGB") for image in batch.pop("image")]
            return batch | dict(processor(images, return_tensors="pt"))

        self.samples, processor = photos(length).samples, ViTImageProcessor()
        paths, labels = map(list, zip(*self.samples, strict=True))
        rows = datasets.Dataset.from_dict({"image": paths, "label": labels})
        self.rows = rows.cast_column("image", datasets.Image())
        self.rows.set_transform(process)

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        return [tuple(row.values())[::-1] for row in self.rows.__getitems__(indices)]


def albumentations(scratch, length):
    import albumentations as A
    import cv2

    geometry = A.RandomResizedCrop((384, 384)), A.HorizontalFlip(), A.VerticalFlip()
    effects = A.Affine((0.9, 1.1), rotate=(-15, 15)), A.RandomBrightnessContrast()
    steps = A.Compose([*geometry, *effects, A.Normalize(), A.ToTensorV2()], seed=0)

    def read(path):
        return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)

    return photos(length, lambda image: steps(image=image)["image"], loader=read)


def by_hand(scratch, length):
    import cv2

    def transform(image):
        image = cv2.resize(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), (224, 224))
        image = (image.astype(np.float32) / 255 - np.float32(MEAN)) / np.float32(STD)
        return torch.from_numpy(image.transpose(2, 0, 1))

    return photos(length, transform, loader=lambda path: cv2.imread(path))


def monai(scratch, length):
    from monai import transforms as M

    start = M.EnsureChannelFirst(channel_dim=-1), M.ScaleIntensity(), M.Resize((224, 224))
    steps = M.Compose([*start, M.RandFlip(0.5), M.RandRotate90(0.5), M.ToTensor(track_meta=False)])
    steps.set_random_state(0)
    return photos(length, steps, loader=lambda path: np.array(Image.open(path).convert("RGB")))


def tiff(scratch, length):
    """Compressed patches of 12 bands and 16 bits, as from a satellite."""
    import tifffile

    def read(path):
        return torch.from_numpy(tifffile.imread(path).astype(np.float32) / 10_000)

    dataset = photos(length, loader=read)
    for index, (path, label) in enumerate(dataset.samples):
        bands = np.asarray(Image.open(path).convert("RGB").resize((128, 128))).astype(np.uint16)
        bands = np.concatenate([bands * gain for gain in (31, 33, 35, 37)], 2).transpose(2, 0, 1)
        tifffile.imwrite(path := scratch / f"{index}.tif", bands, compression="zlib")
        dataset.samples[index] = str(path), label
    return dataset


def draw(count):
    return torch.randint(count, ()).item()


class PngPairs:
    """Large PNG files, which are mosaics of the photos. `samples` has the paths of each pair."""

    def __init__(self, scratch, length):
        tiles = itertools.cycle(path for path, _ in photos().samples)
        pairs = [[scratch / f"{name}-{number}.png" for name in "ab"] for number in range(PAIRS)]
        for paths in pairs:
            for image, path in zip(self.make_pair(tiles), paths, strict=True):
                image.save(path)
        self.samples = [pairs[index % PAIRS] for index in range(length)]

    def __len__(self):
        return len(self.samples)


class Segmentation(PngPairs):
    """The steps of torchvision's reference script for segmentation, at Cityscapes' size."""

    CROP = 768

    @staticmethod
    def make_pair(tiles):
        image = mosaic((2048, 1024), tiles)
        smooth = image.resize((256, 128)).filter(ImageFilter.GaussianBlur(3)).resize(image.size)
        classes = np.asarray(smooth.quantize(20, Image.Quantize.FASTOCTREE))
        return image, Image.fromarray(classes)

    def __getitem__(self, index):
        image, mask = map(Image.open, self.samples[index])
        image = image.convert("RGB")
        side = image.height // 2 + draw(image.height * 3 // 2 + 1)
        image, mask = F.resize(image, side), F.resize(mask, side, v1.InterpolationMode.NEAREST)
        if draw(2):
            image, mask = F.hflip(image), F.hflip(mask)
        if side < self.CROP:
            margins = [0, 0, 0, self.CROP - side]
            image, mask = F.pad(image, margins), F.pad(mask, margins, IGNORED)
        box = v1.RandomCrop.get_params(image, (self.CROP, self.CROP))
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        labels = torch.as_tensor(np.array(mask), dtype=torch.int64)
        return F.normalize(F.to_tensor(image), MEAN, STD), labels


class SuperResolution(PngPairs):
    """A patch of an image of DIV2K's size, and the same part of its smaller copy."""

    PATCH, SCALE = 256, 4

    @classmethod
    def make_pair(cls, tiles):
        image = mosaic((2040, 1356), tiles)
        return image.resize([side // cls.SCALE for side in image.size]), image

    def __getitem__(self, index):
        small, large = (Image.open(path).convert("RGB") for path in self.samples[index])
        box = v1.RandomCrop.get_params(small, (self.PATCH // self.SCALE,) * 2)
        small, large = F.crop(small, *box), F.crop(large, *(self.SCALE * edge for edge in box))
        if draw(2):
            small, large = F.hflip(small), F.hflip(large)
        return F.to_tensor(small), F.to_tensor(large)


class SuperResolutionByOpenCv(SuperResolution):
    """As BasicSR loads its pairs: it decodes bytes, casts all to float, and then crops."""

    def __getitem__(self, index):
        import cv2

        files = (np.frombuffer(path.read_bytes(), np.uint8) for path in self.samples[index])
        small, large = (cv2.imdecode(file, 1).astype(np.float32) / 255 for file in files)
        side = self.PATCH // self.SCALE
        top, left = (draw(length - side + 1) for length in small.shape[:2])
        patches = (
            image[scale * top :, scale * left :][: scale * side, : scale * side]
            for image, scale in ((small, 1), (large, self.SCALE))
        )
        return [
            torch.from_numpy(cv2.cvtColor(x, cv2.COLOR_BGR2RGB)).permute(2, 0, 1) for x in patches
        ]


def mosaic(size, tiles):
    image = Image.new("RGB", size)
    for corner in itertools.product(range(0, size[0], 500), range(0, size[1], 375)):
        image.paste(Image.open(next(tiles)).convert("RGB").resize((500, 375)), corner)
    return image


class Pipeline(NamedTuple):
    """`samples` makes an epoch of about 2 seconds for the unchanged script, in whole waves.

    Attributes:
        make: Makes the dataset of a scratch folder and a length.
        goals: A target, and perhaps an aim, by the name of a column: see `races.py`.
    """

    title: str
    make: Callable
    samples: int
    goals: dict
    batch: int = BATCH
    fidelity: str = "exact"


NO_SLOWER = (0.97,)
PIPELINES = {
    "training": Pipeline(
        "Classification: random resized crop and flip",
        by_pillow(lambda: TRAINING),
        960,
        {"optimize": (2.7, 3.2), "packed": (5.5, 7), "raw": (6, 10), "no workers": (2.6,)},
    ),
    "validation": Pipeline(
        "Validation: resize and centre crop",
        by_pillow(lambda: VALIDATION),
        960,
        {"optimize": (2.9, 3.5), "raw": (15, 25)},
    ),
    "DeiT": Pipeline(
        "DeiT: timm's RandAugment", by_pillow(recipes.deit), 640, {"optimize": (2.1, 3)}
    ),
    "beginner": Pipeline(
        "Resize, rotation and jitter",
        by_pillow(lambda: beginner(224, TO_FLOATS)),
        576,
        {"optimize": (2.5, 3.5), "no workers": (4,)},
    ),
    "MoCo": Pipeline(
        "Self-supervised: MoCo v2",
        by_pillow(recipes.moco_v2),
        384,
        {"optimize": (3, 4.5), "no workers": (5.5,)},
    ),
    "DINO": Pipeline(
        "Self-supervised: DINO",
        by_pillow(lambda: multi_crop(224, TO_FLOATS)),
        192,
        {"optimize": (3.3, 5), "raw": (4.5, 7)},
    ),
    "DINOv2": Pipeline(
        'DINOv2, with `fidelity="close"`',
        by_pillow(recipes.dinov2),
        192,
        {"optimize": (3.3, 5)},
        fidelity="close",
    ),
    "diffusion": Pipeline(
        "Diffusion: Lanczos to 512 px", by_pillow(recipes.diffusion), 320, {"optimize": (3.5, 5)}
    ),
    "segmentation": Pipeline(
        "Segmentation: a 2K PNG and its mask", Segmentation, 48, {"optimize": (3, 4)}, 8
    ),
    "patches": Pipeline(
        "Super-resolution: patches of 2K PNGs",
        SuperResolution,
        48,
        {"optimize": (2.7, 3.6), "no workers": (4,)},
        8,
    ),
    "tensors": Pipeline(
        "Tensors: `decode_image` and v2", tensors, 960, {"optimize": (2,), "no workers": (2.2,)}
    ),
    "ViT": Pipeline(
        "Hugging Face: `datasets`, `ViTImageProcessor`", HuggingFace, 640, {"optimize": (2,)}
    ),
    "albumentations": Pipeline(
        "OpenCV and albumentations, 384 px",
        albumentations,
        512,
        {"optimize": (1.7,), "no workers": (1.6,)},
    ),
    "OpenCV patches": Pipeline(
        "OpenCV: 2K PNGs to float, then patches", SuperResolutionByOpenCv, 48, {"optimize": (2,)}, 8
    ),
    "by hand": Pipeline(
        "OpenCV and NumPy by hand", by_hand, 960, {"optimize": NO_SLOWER, "no workers": (1.6,)}
    ),
    "MONAI": Pipeline(
        "MONAI's 2D transforms", monai, 384, {"optimize": NO_SLOWER, "no workers": NO_SLOWER}
    ),
    "TIFF": Pipeline(
        "`tifffile`: 12 bands of 16 bits",
        tiff,
        512,
        {"optimize": NO_SLOWER, "no workers": NO_SLOWER},
    ),
}
HEADLINE = [
    "training",
    "validation",
    "MoCo",
    "DINO",
    "segmentation",
    "tensors",
    "ViT",
    "albumentations",
    "MONAI",
]
