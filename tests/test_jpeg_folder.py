"""The whole path on CUDA: JPEG files, workers, page-locked buffers and the Triton kernel."""

import contextlib

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import PrefetchLoader
from tests import dry_cuda
from tests.normalize.reference import MEAN, STD, assert_matches, expected, memory_format

pytestmark = pytest.mark.gpu

IMAGES, BATCH, SIDE = 28, 8, 56  # the last batch is short; the others are too large to be packed


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("jpegs"), np.random.default_rng(0)
    for index in range(IMAGES):
        file = root / f"class-{index % 3}" / f"{index}.jpg"
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 256, (70 + index, 90, 3), np.uint8)).save(file)
    return root


def augmented(folder):
    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    dataset = ImageFolder(folder, transforms.Compose([*steps, transforms.PILToTensor()]))
    generator = torch.Generator().manual_seed(0)
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=2, generator=generator)


@pytest.mark.parametrize(
    ("dtype", "channels_last"), [(torch.float32, False), (torch.bfloat16, True)], ids=str
)
def test_a_folder_of_jpegs_gives_the_reference_values(folder, dtype, channels_last):
    options = {"mean": MEAN, "std": STD, "dtype": dtype, "channels_last": channels_last}
    logged = dry_cuda.calls() if dry_cuda.active() else contextlib.nullcontext()
    with logged as log, PrefetchLoader(augmented(folder), "cuda", **options) as loader:
        batches = [*loader, *loader]
        paths = loader.stats.paths

    plain = augmented(folder)
    for (images, labels), (pixels, plain_labels) in zip(batches, [*plain, *plain], strict=True):
        assert images.is_cuda and labels.is_cuda and images.dtype == dtype
        assert images.is_contiguous(memory_format=memory_format(channels_last))
        assert_matches(images, expected(pixels))
        assert labels.tolist() == plain_labels.tolist()
    assert len(batches) == 8
    assert paths["side_stream"] == "on"
    assert paths["shared_buffers"] == "on: page-locked"
    assert paths["normalization"] == "on: Triton kernel"
    if log is not None:
        assert "cudaHostRegister" in {call["call"] for call in log}
        copies = [call for call in log if "source" in call and int(call["bytes"]) > 3 * SIDE**2]
        assert [copy["source"] for copy in copies] == ["pinned"] * len(batches)
