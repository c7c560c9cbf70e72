"""Where normalization cannot move, the error names the obstacle."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import PrefetchLoader, normalize_on_device
from tests.vision.datasets import (
    MEAN,
    STD,
    Pictures,
    assert_offloaded,
    loader_of,
    picture,
    pixels,
    usual,
)


def assert_refused(loader, obstacle, error=ValueError):
    with pytest.raises(error, match=obstacle) as caught:
        normalize_on_device(loader if isinstance(loader, DataLoader) else loader_of(loader), "cpu")
    assert "PILToTensor()" in str(caught.value)
    assert "PrefetchLoader(loader, mean=" in str(caught.value)


class Squashing(v1.Normalize):
    def forward(self, image):
        return super().forward(image).tanh()


class Rolling(v1.Compose):
    def __call__(self, image):
        return super().__call__(image).roll(1)


NORMALIZE = v1.Normalize(MEAN, STD)


@pytest.mark.parametrize(
    ("steps", "obstacle"),
    [
        ([usual(), v1.RandomErasing(1), NORMALIZE], "Normalize uses the normalized image"),
        ([usual(), v2.ToDtype(torch.int16)], "ToDtype uses the normalized image"),
        ([v1.ToTensor(), v1.Resize(8), NORMALIZE], "Resize uses the float image"),
        ([v1.ToTensor(), v1.Resize(8)], "Resize uses the float image"),
        ([v1.PILToTensor(), lambda x: x / 255, NORMALIZE], "Normalize is given floats"),
        ([v1.ToTensor(), Squashing(MEAN, STD)], "Squashing uses the normalized image, in `tanh`"),
        ([Rolling([usual()])], "Rolling uses the normalized image, in `roll`"),
        ([v1.PILToTensor()], "no image comes from a step that it knows"),
        ([v2.ToImage(), v2.ToDtype(torch.int16)], "int16 is not a float type"),
        ([usual(mean=torch.rand(3, 12, 14))], "Normalize uses the float image"),
    ],
)
def test_transforms(steps, obstacle):
    assert_refused(Pictures(v1.Compose(steps)), obstacle)


@pytest.mark.parametrize(
    ("read", "obstacle"),
    [
        (partial(picture, mode="I"), "mode I,"),
        (partial(picture, mode="F"), "mode F,"),
        (lambda index: picture(index, "L").convert("I;16"), "mode I;16,"),
        (lambda index: pixels(index).astype(np.float32), "float32 values"),
    ],
)
def test_images_of_more_than_eight_bits(read, obstacle):
    transform = v1.ToTensor()
    assert_refused(Pictures(transform, read=read), obstacle)
    later = Pictures(transform, read=lambda index: read(index) if index > 3 else picture(0, "L"))
    batches = iter(normalize_on_device(loader_of(later), "cpu"))
    next(batches)
    with pytest.raises(ValueError, match=obstacle):
        next(batches)


def zero_a_row(image):
    image[:, 0] = 0
    return image


USES = {
    "mul": lambda image: image * image,
    "__setitem__": zero_a_row,
    "numpy": lambda image: image.numpy(),
    "mean": lambda image: (image.mean(), image)[1],
    "data": lambda image: image.data,
    "stack": lambda image: torch.stack([image, image], axis=1),
}


@pytest.mark.parametrize("name", USES)
def test_datasets_that_go_on_after_the_transform(name):
    dataset = Pictures(sample=lambda self, index: USES[name](self.transform(picture(index))))
    assert_refused(dataset, f"the dataset or collate_fn uses the normalized image, in `{name}`")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "obstacle"),
    [
        (lambda image: (zero_a_row(image), 0), "uses the normalized image"),
        (lambda image: (torch.zeros(image.shape), 0), "others that are floats already"),
    ],
)
def test_a_later_sample_raises_even_where_the_dataset_catches_errors(odd, obstacle, workers):
    def sample(dataset, index):
        try:
            image = dataset.transform(picture(index))
            return odd(image) if index == 6 else (image, index)
        except BaseException:
            return dataset[0]

    wrapped = normalize_on_device(loader_of(Pictures(sample=sample), num_workers=workers), "cpu")
    with pytest.raises(ValueError, match=obstacle):
        list(wrapped)


def test_a_part_that_sends_no_floats():
    parts = ConcatDataset([Pictures(), Pictures(), Pictures(v1.PILToTensor())])
    assert_refused(Subset(parts, [0, 9, 20]), "no image comes from")


def test_a_hook_that_changes_the_result():
    hooked = usual()
    hooked.transforms[-1].register_forward_hook(lambda module, inputs, output: output.sin())
    assert_refused(ConcatDataset([Pictures(), Pictures(hooked)]), "Normalize uses .* in `sin`")


def test_loaders():
    class Custom(DataLoader):
        def __iter__(self):
            return super().__iter__()

    def mixup(samples):
        images, labels = default_collate(samples)
        return (images + images.roll(1, 0)) / 2, labels

    assert_refused(loader_of(Pictures(), collate_fn=mixup), "collate_fn uses .* in `roll`")
    assert_refused(Custom(Pictures()), "this is a Custom", TypeError)
    assert_refused(loader_of([torch.zeros(3, 4, 4)]), "no image comes from")
    for other in ([1], PrefetchLoader(loader_of(Pictures()), "cpu")):
        with pytest.raises(TypeError, match=f"this is a {type(other).__name__}"):
            normalize_on_device(other)


def test_an_extension_of_default_collate(monkeypatch):
    def pad(samples, *, collate_fn_map):
        return samples

    monkeypatch.setitem(default_collate_fn_map, int, pad)  # for the labels, which is fine
    wrapped = assert_offloaded(loader_of(Pictures()))
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, pad)
    assert_refused(Pictures(), "pad, in default_collate_fn_map")
    with pytest.raises(ValueError, match="pad, in default_collate_fn_map"):
        list(wrapped)


@pytest.mark.parametrize("option", ["mean", "std", "max_value", "channel_dim", "images"])
def test_options_that_the_transform_decides(option):
    with pytest.raises(TypeError, match=f"finds {option} in the dataset's transform"):
        normalize_on_device(loader_of(Pictures()), "cpu", **{option: 1})


def test_the_datasets_own_error_comes_through():
    gray = Pictures(read=partial(picture, mode="L"))
    with pytest.raises(RuntimeError, match="broadcast shape"):
        list(normalize_on_device(loader_of(gray), "cpu"))
