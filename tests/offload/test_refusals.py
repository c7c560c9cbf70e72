"""Whatever might yield other values is refused, by name."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import PrefetchLoader, normalize_on_device
from tests.offload.datasets import (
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


class Inverting(v1.Normalize):
    def forward(self, image):
        return -super().forward(image)


class Backwards(v1.Compose):
    def __call__(self, image):
        return super().__call__(image).flip(0)


NORMALIZE = v1.Normalize(MEAN, STD)


@pytest.mark.parametrize(
    ("steps", "obstacle"),
    [
        ([usual(), v1.RandomErasing(p=0)], "Normalize is followed by RandomErasing"),
        ([usual(), NORMALIZE], "Normalize is followed by Normalize"),
        ([usual(), v2.ToDtype(torch.half)], "Normalize is followed by ToDtype"),
        ([v1.ToTensor(), v1.Resize(8), NORMALIZE], "ToTensor is followed by Resize"),
        ([v1.ToTensor(), v1.Resize(8)], "ToTensor is followed by Resize"),
        ([v1.functional.to_tensor, NORMALIZE], "no ToTensor, .* before Normalize"),
        ([v1.ToTensor(), Inverting(MEAN, STD)], "Inverting is a subclass"),
        ([Backwards([usual()])], "no image that comes from a .transform"),
        ([v1.PILToTensor()], "no image that comes from a .transform"),
        ([v2.ToImage(), v2.ToDtype(torch.int16)], "makes no float image"),
        ([usual(mean=torch.rand(3, 12, 14))], "one mean and std a channel"),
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
    later = Pictures(transform, read=lambda index: read(index) if index == 6 else picture(0, "L"))
    batches = iter(normalize_on_device(loader_of(later), "cpu"))
    next(batches)
    with pytest.raises(ValueError, match=obstacle):
        next(batches)


def zero_a_corner(image):
    image[:, :2, :2] = 0
    return image


USES = {
    "mul": lambda image: image * 2,
    "__setitem__": zero_a_corner,
    "numpy": lambda image: image.numpy(),
    "mean": lambda image: (image.mean(), image)[1],
    "data": lambda image: image.data,
    "stack": lambda image: torch.stack([image, image], axis=1),
}


@pytest.mark.parametrize("name", USES)
def test_datasets_that_go_on_after_the_transform(name):
    dataset = Pictures(sample=lambda self, index: USES[name](self.transform(picture(index))))
    assert_refused(dataset, f"goes on to use the normalized image, in `{name}`")


CONSTRUCTORS = {
    "tensor": torch.tensor,
    "Tensor": torch.Tensor,
    "FloatTensor": torch.FloatTensor,
    "as_tensor": partial(torch.as_tensor, dtype=torch.float64),
    "new_tensor": torch.zeros(()).new_tensor,
    "as_subclass": lambda image: image.as_subclass(torch.Tensor),
    "Variable": torch.autograd.Variable,
}


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_a_later_sample_that_makes_another_tensor_of_its_image(name):
    def sample(dataset, index):
        image = dataset.transform(picture(index))
        return image, float(CONSTRUCTORS[name](image).mean()) if index == 6 else 0.0

    wrapped = normalize_on_device(loader_of(Pictures(sample=sample)), "cpu")
    with pytest.raises(ValueError, match="goes on to use the normalized image"):
        list(wrapped)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("odd", "obstacle"),
    [
        (lambda image: (zero_a_corner(image), 0), "goes on to use"),
        (lambda image: (torch.zeros(image.shape), 0), "no image that comes from"),
        (lambda image: (0, image), r"fields \('0',\) of one sample and \('1',\) of another"),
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


@pytest.mark.parametrize(
    ("other", "obstacle"),
    [
        (usual(mean=0.5), r"statistics disagree.*0\.485.* 0\.5\)"),
        (v1.ToTensor(), "statistics disagree"),
        (v1.PILToTensor(), "no image that comes from"),
    ],
)
def test_parts_that_disagree(other, obstacle):
    parts = ConcatDataset([Pictures(), Pictures(), Pictures(other)])
    assert_refused(Subset(parts, [0, 9, 20]), obstacle)


def test_a_difference_between_the_two_loads():
    hooked = usual()
    hooked.transforms[-1].register_forward_hook(lambda module, inputs, output: output + 1e-3)
    assert_refused(ConcatDataset([Pictures(), Pictures(hooked)]), "field '0' differs")

    def sample(dataset, index):
        image = dataset.transform(picture(index))
        return {"image": image, "label": int(type(image) is torch.Tensor)}

    assert_refused(Pictures(sample=sample), "field 'label' differs")


def test_a_cache_of_normalized_images():
    def sample(dataset, index):
        return dataset.cache.setdefault(index, dataset.transform(picture(index)))

    dataset = Pictures(sample=sample)
    dataset.cache = {}
    assert_refused(dataset, "keeps its normalized images")
    assert dataset.cache == {}


def test_a_stream_that_the_probe_would_use_up():
    class Once(IterableDataset):
        def __init__(self):
            self.transform, self.source = usual(), (picture(index) for index in range(3))

        def __iter__(self):
            return map(self.transform, self.source)

    dataset = Once()
    assert_refused(dataset, r"use it up from the stream \.source")
    assert len(list(dataset)) == 3


def test_loaders():
    class Custom(DataLoader):
        pass

    def mixup(samples):
        return samples

    assert_refused(loader_of(Pictures(), collate_fn=mixup), "custom collate_fn mixup")
    assert_refused(loader_of(Pictures(), batch_size=None, collate_fn=mixup), "collate_fn mixup")
    assert_refused(Custom(Pictures()), "this is a Custom", TypeError)
    assert_refused(loader_of([torch.zeros(3, 4, 4)]), "no image that comes from")
    for other in ([1], PrefetchLoader(loader_of(Pictures()), "cpu")):
        with pytest.raises(TypeError, match=f"this is a {type(other).__name__}"):
            normalize_on_device(other)


@pytest.mark.parametrize("kind", [torch.Tensor, tuple])
def test_an_extension_of_default_collate(monkeypatch, kind):
    def pad(samples, *, collate_fn_map):
        return samples

    monkeypatch.setitem(default_collate_fn_map, int, pad)  # for the labels, which is fine
    wrapped = assert_offloaded(loader_of(Pictures()))
    monkeypatch.setitem(default_collate_fn_map, kind, pad)
    assert_refused(Pictures(), "pad, in default_collate_fn_map")
    with pytest.raises(ValueError, match="pad, in default_collate_fn_map"):
        list(wrapped)


@pytest.mark.parametrize("option", ["mean", "std", "max_value", "channel_dim", "images"])
def test_options_that_the_transform_decides(option):
    with pytest.raises(TypeError, match=f"finds {option} in the dataset's transform"):
        normalize_on_device(loader_of(Pictures()), "cpu", **{option: 1})


def test_the_datasets_own_error_comes_through():
    gray = Pictures(read=partial(picture, mode="L"))
    with pytest.raises(RuntimeError, match="broadcast shape") as caught:
        normalize_on_device(loader_of(gray), "cpu")
    assert "failed to load in the main process" in caught.value.__notes__[0]
