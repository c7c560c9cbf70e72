"""Whatever is accepted yields what the unchanged loader yields."""

from collections import namedtuple
from functools import partial

import pytest
import torch
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, Subset
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import normalize_on_device
from tests.vision.datasets import (
    MEAN,
    STD,
    Pictures,
    assert_equal,
    assert_offloaded,
    loader_of,
    picture,
    pixels,
    seeded_epoch,
    usual,
)

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor")

Pair = namedtuple("Pair", "label photo")


def modern(dtype=torch.float32, *last):
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(dtype, scale=True)]
    return v2.Compose([*steps, v2.Normalize(MEAN, STD), *last])


SPELLINGS = {
    "v1": lambda: usual(v1.RandomResizedCrop(8), v1.RandomHorizontalFlip()),
    "v1 convert": lambda: v1.Compose(
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(MEAN, STD, True)]
    ),
    "v2": modern,
    "v2 pure": lambda: modern(torch.float32, v2.ToPureTensor()),
    "switched off": lambda: modern(torch.float32, torch.nn.Identity(), v2.Identity()),
    "five crops": lambda: v2.Compose([v2.ToImage(), v2.FiveCrop(4), v2.ToDtype(torch.float, True)]),
    "v2 deprecated": lambda: v2.Compose([v2.ToTensor(), v2.Normalize(MEAN, STD)]),
    "v2 convert": lambda: v2.Compose(
        [v2.PILToTensor(), v2.ConvertImageDtype(), v1.Normalize(MEAN, STD)]
    ),
    "unscaled": lambda: v2.Compose(
        [v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([124, 116, 104], [58, 57, 57])]
    ),
    "nested": lambda: v1.Compose(
        [
            v1.Compose([v1.RandomCrop(8), v2.Compose([v2.PILToTensor()])]),
            torch.nn.Sequential(v1.ConvertImageDtype(torch.float), v1.Normalize(MEAN, STD)),
        ]
    ),
    "to float alone": v1.ToTensor,
    "one number": lambda: usual(mean=0.5, std=(2.0,)),
    "tensors": lambda: usual(mean=torch.tensor(MEAN), std=torch.tensor(STD).view(3, 1, 1)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("batch_size", [3, None])
def test_spellings(spelling, batch_size):
    dataset = Pictures(SPELLINGS[spelling]())
    assert_offloaded(loader_of(dataset, batch_size=batch_size, shuffle=True))


def test_on_each_device(device):
    dataset = Pictures(modern(), read=partial(picture, side=96))
    loader = loader_of(dataset, shuffle=True, num_workers=2)
    wrapped = assert_offloaded(loader, device)
    assert wrapped.loader is loader and wrapped.dataset is dataset
    assert next(iter(wrapped))[0].device == device


def test_options_reach_the_loader():
    loader = loader_of(Pictures(read=partial(picture, side=96)), num_workers=1)
    wrapped = normalize_on_device(
        loader, "cpu", dtype=torch.bfloat16, channels_last=True, transform=lambda batch: -batch[0]
    )
    for images, (expected, _) in zip(wrapped, loader, strict=True):
        assert images.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(images, -expected.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_target_dtypes(dtype):
    assert_offloaded(loader_of(Pictures(modern(dtype))))


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGBA", "CMYK", "YCbCr"])
def test_eight_bit_modes(mode):
    transform = usual(mean=[0.5], std=[0.25])
    assert_offloaded(loader_of(Pictures(transform, read=partial(picture, mode=mode))))


@pytest.mark.parametrize("batch_size", [4, None])
def test_v2_broadcasts_gray_to_three_channels(batch_size):
    mixed = Pictures(modern(), read=lambda index: picture(index, "RGB" if index % 3 else "L"))
    assert_offloaded(loader_of(mixed, batch_size=batch_size))


@pytest.mark.parametrize("kind", ["array", "gray array", "tensor"])
def test_a_buffer_that_the_dataset_refills(kind):
    buffer = pixels(0)

    def read(index):
        buffer[:] = pixels(index)
        tensor = torch.from_numpy(buffer).permute(2, 0, 1)
        return {"array": buffer, "gray array": buffer[..., 0], "tensor": tensor}[kind]

    transform = v1.ConvertImageDtype(torch.float) if kind == "tensor" else v1.ToTensor()
    assert_offloaded(loader_of(Pictures(transform, read=read)))


SAMPLES = {
    "bare": lambda view, i: view(),
    "second": lambda view, i: (torch.from_numpy(pixels(i)), view(), f"name {i}"),
    "decoy key": lambda view, i: {"image": pixels(i), "a.b": {7: view()}, "weight": i / 3},
    "named": lambda view, i: Pair(i, view()),
    "views": lambda view, i: ([view(), view()], i),
    "target too": lambda view, i: (view(), view()),
    "twice the same": lambda view, i: [view()] * 2,
    "frames": lambda view, i: (torch.stack([view(), view()]), i),
    "with its size": lambda view, i: ((image := view()), image.shape[-1], str(image.dtype)),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("batch_size", [3, None])
def test_the_images_are_found(name, batch_size):
    def sample(dataset, index):
        return SAMPLES[name](lambda: dataset.transform(picture(index)), index)

    assert_offloaded(loader_of(Pictures(usual(v1.RandomCrop(8)), sample), batch_size=batch_size))


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("last", [[], [v2.ToPureTensor()]])
def test_whole_samples_with_masks_and_boxes(batch_size, last):
    def sample(dataset, index):
        target = {
            "mask": tv_tensors.Mask(pixels(index)[..., 0]),
            "boxes": tv_tensors.BoundingBoxes([[1, 2, 5, 6]], format="XYXY", canvas_size=(12, 14)),
            "labels": torch.tensor([index], dtype=torch.uint8),
        }
        return dataset.transform(picture(index), target)

    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
    assert_offloaded(loader_of(Pictures(modern(dtypes, *last), sample), batch_size=batch_size))


@pytest.mark.parametrize("last", [[], [v2.ToPureTensor()]])
def test_isinstance_answers_as_usual(last):
    def sample(dataset, index):
        image = dataset.transform(picture(index))
        return image, isinstance(image, tv_tensors.Image), isinstance(dataset.transform, v2.Compose)

    assert_offloaded(loader_of(Pictures(modern(torch.float32, *last), sample)))


def test_a_configuration_that_names_a_transform_is_no_dataset():
    class Configuration(dict):
        def __init__(self, **settings):
            super().__init__(settings)
            self.__dict__ = self

    dataset = Pictures(sample=lambda self, i: (self.transform(picture(i)), self.settings["size"]))
    dataset.settings = Configuration(transform="usual", size=3)
    assert_offloaded(loader_of(dataset))


def test_subsets_and_concatenations():
    def broken_at_first(index):
        return picture(index - 1)

    unused = Pictures(usual(mean=0, std=1))
    parts = [Subset(Pictures(read=broken_at_first), [5, 2]), Pictures(length=0), Pictures(modern())]
    dataset = Subset(ConcatDataset([ConcatDataset(parts), unused]), torch.tensor([9, 1, 0, 4, 3]))
    assert_offloaded(loader_of(dataset, shuffle=True))
    assert_offloaded(loader_of(Pictures(read=broken_at_first), sampler=[3, 1]))


@pytest.fixture
def voc(tmp_path):
    root = tmp_path / "VOCdevkit" / "VOC2012"
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (root / folder).mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("0\n1\n2\n")
    for index in range(3):
        picture(index).save(root / f"JPEGImages/{index}.jpg")
        picture(index, "P").save(root / f"SegmentationClass/{index}.png")
    return partial(datasets.VOCSegmentation, tmp_path)


def test_voc_applies_transforms_not_transform(voc):
    dataset = voc(transform=usual(), target_transform=v1.ToTensor())
    dataset.transform = usual(mean=0, std=9)  # which VOC never reads
    assert_offloaded(loader_of(dataset))
    assert_offloaded(loader_of(datasets.wrap_dataset_for_transforms_v2(voc(transforms=modern()))))


def test_image_folder_applies_transform_not_transforms(tmp_path):
    (tmp_path / "cats").mkdir()
    picture(0).save(tmp_path / "cats" / "0.jpg")
    dataset = datasets.ImageFolder(tmp_path, usual(v1.ToTensor(), v1.RandomErasing()))
    dataset.transform = usual()
    assert_offloaded(loader_of(dataset))


class Stream(IterableDataset):
    def __init__(self):
        self.transform, self.epoch = usual(), 0

    def __iter__(self):
        self.epoch += 1
        return ((self.transform(picture(i)), i) for i in range(self.epoch, self.epoch + 5))


def test_iterable_datasets_keep_their_count_of_epochs():
    plain, loader = (loader_of(ChainDataset([Stream(), Stream()])) for _ in range(2))
    wrapped = normalize_on_device(loader, "cpu")
    for _ in range(2):
        assert_equal(seeded_epoch(wrapped), seeded_epoch(plain))


def test_an_empty_dataset_yields_nothing():
    assert list(normalize_on_device(loader_of(Pictures(length=0)), "cpu")) == []
