"""Image pipelines as public training code writes them. Each is built from a folder of JPEGs."""

import io
import random
import tarfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from tests.vision.datasets import MEAN, STD, usual

COUNT = 8


class Pipeline(NamedTuple):
    dataset: Any
    collate: Any = None
    uint8: int = 1  # how many tensors of a batch cross as uint8


def write_photos(root):
    """A folder for `ImageFolder`, and the same files in a tar shard."""
    generator = np.random.default_rng(0)
    with tarfile.open(root / "shard.tar", "w") as shard:
        for index in range(COUNT):
            path = root / "folder" / f"class{index % 2}" / f"{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            coarse = generator.integers(256, size=(9, 12, 3), dtype=np.uint8)
            PIL.Image.fromarray(coarse).resize((64 + index, 56)).save(path)
            for suffix, data in (("jpg", path.read_bytes()), ("cls", str(index).encode())):
                member = tarfile.TarInfo(f"{index}.{suffix}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return root


def files(root):
    return sorted(str(path) for path in Path(root).glob("folder/*/*.jpg"))


def folder(root, transform):
    return ImageFolder(Path(root, "folder"), transform)


def training(*last, size=40):
    return v1.Compose([usual(v1.RandomResizedCrop(size), v1.RandomHorizontalFlip()), *last])


def to_float_v2(*last):
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD), *last]


class Preset:
    def __init__(self):
        crop = [v2.RandomResizedCrop(40), v2.TrivialAugmentWide(), v2.PILToTensor()]
        self.steps = v2.Compose([*crop, *to_float_v2(v2.RandomErasing(0.6), v2.ToPureTensor())])

    def __call__(self, image):
        return self.steps(image)


class Views:
    def __init__(self):
        self.large, self.small = training(), usual(v1.RandomCrop(16), v1.ColorJitter(0.4), mean=0.5)

    def __call__(self, image):
        return [self.large(image), self.large(image), *(self.small(image) for _ in range(2))]


AUGMENT = training()


class OwnFiles(Dataset):
    def __init__(self, root, augment=None):
        self.paths, self.augment = files(root), augment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = PIL.Image.open(self.paths[index]).convert("RGB")
        return {"photo": (self.augment or AUGMENT)(image).float(), "path": self.paths[index]}


class Forgiving(OwnFiles):
    def __getitem__(self, index):
        try:
            return AUGMENT(PIL.Image.open(self.paths[index] + "?" * (index in (0, 6))))
        except OSError:
            return torch.zeros(3, 40, 40)


class Albumentations(OwnFiles):
    def __init__(self, root):
        import albumentations
        from albumentations.pytorch import ToTensorV2

        steps = [albumentations.RandomCrop(40, 40), albumentations.HorizontalFlip()]
        steps += [albumentations.Normalize(), ToTensorV2()]
        targets = {"other": "image"}
        super().__init__(root, albumentations.Compose(steps, additional_targets=targets, seed=1))

    def __getitem__(self, index):
        import cv2

        image = cv2.cvtColor(cv2.imread(self.paths[index]), cv2.COLOR_BGR2RGB)
        return self.augment(image=image, other=255 - image, mask=image[..., 0] // 64)


class Lmdb(OwnFiles):
    def __init__(self, root):
        import lmdb

        super().__init__(root)
        self.path, self.environment = str(root / f"lmdb{next(_numbers)}"), None
        with lmdb.open(self.path) as environment, environment.begin(write=True) as transaction:
            for path in self.paths:
                transaction.put(path.encode(), Path(path).read_bytes())

    def __getitem__(self, index):
        import lmdb

        self.environment = self.environment or lmdb.open(self.path, readonly=True, lock=False)
        with self.environment.begin() as transaction:
            data = transaction.get(self.paths[index].encode())
        return AUGMENT(PIL.Image.open(io.BytesIO(data)).convert("RGB")), index


_numbers = iter(range(10**6))


def _transform_rows(rows):
    rows["pixel_values"] = [AUGMENT(image.convert("RGB")) for image in rows["image"]]
    return rows


def _stack_rows(rows):
    labels = torch.tensor([row["label"] for row in rows])
    return {"pixel_values": torch.stack([row["pixel_values"] for row in rows]), "labels": labels}


def hugging_face(root):
    import datasets

    table = datasets.Dataset.from_dict({"image": files(root), "label": list(range(COUNT))})
    table = table.cast_column("image", datasets.Image())
    table.set_transform(_transform_rows)
    return Pipeline(table, _stack_rows)


def shards(root):
    import webdataset

    source = webdataset.WebDataset(str(root / "shard.tar"), shardshuffle=False, empty_check=False)
    return source.decode("pil").to_tuple("jpg", "cls").map_tuple(AUGMENT, int)


def timm_transform(root, **options):
    from timm.data import create_transform

    return Pipeline(folder(root, create_transform(40, **options)))


def _mix(samples):
    choices = [v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)]
    return v2.RandomChoice(choices)(*default_collate(samples))


def _of(make_transform, **others):
    return lambda root: Pipeline(folder(root, make_transform()), **others)


TIMM_TRAINING = {"is_training": True, "auto_augment": "rand-m9", "re_prob": 0.6, "re_mode": "pixel"}

PIPELINES = {
    "v1 training": _of(training),
    "v1 validation": _of(lambda: usual(v1.Resize(48), v1.CenterCrop(40))),
    "v2 training": _of(
        lambda: v2.Compose([v2.ToImage(), v2.RandomResizedCrop(40), *to_float_v2()])
    ),
    "v2 validation": _of(
        lambda: v2.Compose([v2.Resize(48), v2.CenterCrop(40), v2.ToImage(), *to_float_v2()])
    ),
    "weights": _of(partial(ResNet18_Weights.DEFAULT.transforms, crop_size=40, resize_size=48)),
    "preset": _of(Preset),
    "views": _of(Views, uint8=4),
    "own files": lambda root: Pipeline(OwnFiles(root)),
    "albumentations": lambda root: Pipeline(Albumentations(root), uint8=2),
    "hugging face": hugging_face,
    "webdataset": lambda root: Pipeline(shards(root)),
    "timm training": partial(timm_transform, **TIMM_TRAINING),
    "timm validation": timm_transform,
    "lmdb": lambda root: Pipeline(Lmdb(root)),
    "erasing": _of(lambda: training(v1.RandomErasing(0.6, value="random"))),
    "mixup": _of(training, collate=_mix, uint8=0),
    "zeros for a corrupt file": lambda root: Pipeline(Forgiving(root), uint8=0),
}


class Everything(IterableDataset):
    """A batch of each pipeline at once, so that one new interpreter serves for all of them."""

    def __init__(self, root):
        self.pipelines = {name: build(root) for name, build in PIPELINES.items()}

    def __iter__(self):
        random.seed(0), np.random.seed(0)
        yield {
            name: (collate or default_collate)(_first_four(dataset))
            for name, (dataset, collate, _) in self.pipelines.items()
        }


def _first_four(dataset):
    if isinstance(dataset, IterableDataset):
        return list(dataset)[:4]
    return [dataset[index] for index in range(4)]
