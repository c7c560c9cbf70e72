"""Whatever a dataset does with its normalized image, the values are right."""

import copy
import io
import pickle
import weakref
from functools import partial, reduce
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from prefetch.vision import patches, patching
from prefetch.vision.floats.tensor import floats_of
from prefetch.vision.session import Session
from tests.vision.chains import random_tensor_chain
from tests.vision.datasets import MEAN, STD, picture, usual

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")

SOURCES = {
    "v1": usual(),
    "v1 scaled": v1.ToTensor(),
    "interleaved": v1.Compose(
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float), v1.Normalize(MEAN, STD)]
    ),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]),
}


def edited(edit):
    """The image after an edit in place, whose result must be that very image."""

    def use(image):
        result = edit(image)
        return image, result is image

    return use


def seen_through(make_alias):
    def use(image):
        alias = make_alias(image)
        image.add_(1)
        before = alias.clone()
        alias.mul_(2)
        return before, image, alias

    return use


def erase(image, value=0.0):
    image[:, 1:4, -5:] = value
    return image


def erased_before_and_after_a_view(image):
    stack = torch.stack([erase(image.clone(), 7), image])
    view = stack[1]
    erase(view, 3)
    return stack, view, stack[0], image


def saved(image):
    file = io.BytesIO()
    torch.save(image.as_subclass(torch.Tensor), file)
    return torch.load(io.BytesIO(file.getvalue()))


def with_an_attribute(image):
    image.path = "cat.jpg"
    return image + 1, image.path


def weakly_held(image):
    reference = weakref.ref(image)
    image.unsqueeze_(0).neg_()
    return reference() is image, tuple(image.shape), image * 1


STAY_LAZY = {
    "float": lambda image: image.float(),
    "to": lambda image: image.to("cpu", torch.float32).cpu().type(torch.FloatTensor),
    "clone": lambda image: image.clone(),
    "deepcopy": copy.deepcopy,
    "stack": lambda image: torch.stack([image, image], dim=0),
    "entry of a stack": lambda image: torch.stack([erase(image.clone()), image])[-2],
    "collate": lambda image: default_collate([image, image]),
    "erase": erase,
    "erase with noise": lambda image: erase(image, torch.randn(3, 3, 5)),
    "as an Image": lambda image: image.as_subclass(tv_tensors.Image),
    "arithmetic": lambda image: 1 - (image * 2 + torch.ones(3, 1, 1)).clamp_(min=0),
    "half": lambda image: image.half(),
    "views": lambda image: image.unsqueeze(0).squeeze()[1:, ::2, torch.tensor(3) :],
    "a view of an edit": lambda image: (image[:, 2:], image.mul_(3))[0],
    "an edit of a view": lambda image: (image[None].mul_(3), image)[1],
    "an entry by iteration": lambda image: list(torch.stack([image, image.clone()]))[1],
    "cat": lambda image: torch.cat([image.contiguous()[None], -image.contiguous()[None]]),
    "measured": lambda image: (image.shape, image.size(1), len(image), image.dtype, image)[-1],
}

NEED_VALUES = {
    "arithmetic": lambda image: (2 * image - image.mean()) / image.std(),
    "constants by column": lambda image: image * torch.arange(14.0) + torch.ones(12, 1),
    "alpha": lambda image: image.half().add(0.3, alpha=0.7),
    "zeros of both signs": lambda image: [(image * x).signbit() for x in (0.0, -0.0, 0, False)],
    "an edit of a part": lambda image: (image[:, 2:].mul_(3), image[:1].neg_(), image),
    "an edit of a real tensor": lambda image: torch.ones(3, 12, 14).mul_(image),
    "erased after a slice": lambda image: (image[:, 2:], erase(image)),
    "NumPy's keywords": lambda image: image[None].squeeze(axis=0),
    "comparison": lambda image: image == image.flip(-1),
    "indexing": lambda image: (image[0], image[..., ::2], image[image > 0], list(image)),
    "as an index": lambda image: torch.arange(9.0)[image.long()],
    "numpy": lambda image: (image.numpy(), np.asarray(image), np.stack([image]), image.tolist()),
    "dlpack": np.from_dlpack,
    "layout": lambda image: (image.stride(), image.is_contiguous(), image.contiguous().view(-1)),
    "casts": lambda image: (image.half(), image.to(torch.float64), image.to(image, copy=True)),
    "type": lambda image: (image.type(), isinstance(image, torch.FloatTensor)),
    "repr": lambda image: (repr(image), f"{image}"),
    "cat": lambda image: torch.cat([image, torch.ones(1, 12, 14), image]),
    "stack at 1": lambda image: torch.stack([image, image], 1),
    "stack with floats": lambda image: default_collate([torch.zeros(3, 12, 14), image]),
    "stack of floats": lambda image: default_collate([image, torch.zeros(3, 12, 14)]),
    "keyword": lambda image: torch.add(input=torch.ones(()), other=image),
    "out": edited(lambda image: torch.add(torch.ones(3, 12, 14), 1, out=image)),
    "in place": edited(lambda image: image.clamp_(0, 0.5)),
    "new shape": edited(lambda image: image.unsqueeze_(0)),
    "normalized in place": edited(v1.Normalize(0.5, 2.0, inplace=True)),
    "assigned from": lambda image: erase(torch.zeros(3, 12, 14), image[:, :3, :5]),
    "copied from": lambda image: torch.zeros(3, 12, 14).copy_(image),
    "erased, then normalized": lambda image: v1.Normalize(0.5, 2.0)(erase(image)),
    "a view sees an edit": erased_before_and_after_a_view,
    "detach": seen_through(lambda image: image.detach()),
    "as_subclass": seen_through(lambda image: image.as_subclass(torch.Tensor)),
    "permute": seen_through(lambda image: image.permute(1, 2, 0)),
    "data": seen_through(lambda image: image.data),
    "from_numpy": seen_through(lambda image: torch.from_numpy(image.numpy())),
    "clone is apart": seen_through(lambda image: image.clone()),
    "tensor": torch.tensor,
    "Tensor": lambda image: [x * 1 for x in seen_through(torch.Tensor)(image)],
    "as_tensor": lambda image: torch.as_tensor(image, dtype=torch.float64),
    "new_tensor": torch.zeros(()).new_tensor,
    "Variable": lambda image: torch.autograd.Variable(image) + 0,
    "Parameter": lambda image: torch.nn.Parameter(image).sum().detach(),
    "Image": tv_tensors.Image,
    "Mask": tv_tensors.Mask,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "copy": copy.copy,
    "save": saved,
    "attribute": with_an_attribute,
    "weak reference": weakly_held,
    "its class": lambda image: torch.ones(2).as_subclass(type(image)) + 1,
    "wrap": lambda image: tv_tensors.wrap(torch.ones(3, 2, 2), like=image) + 1,
    "to PIL": lambda image: np.asarray(v1.ToPILImage()(image)),
    "v1 resize": v1.Resize(6),
    "v2 resize": v2.Resize(6),
    "v2 function": lambda image: functional.horizontal_flip(image),
    "v2 by class": v2.ToDtype({tv_tensors.Image: torch.float64, "others": None}),
    "module": torch.nn.AvgPool2d(2),
}


def run(source, use, *, is_lazy):
    torch.manual_seed(0)
    if not is_lazy:
        return use(SOURCES[source](picture(1)))
    with patching.patched(patches.NORMALIZATION, Session()):
        image = SOURCES[source](picture(1))
        assert floats_of(image)
        return use(image)


def assert_identical(got, expected):
    if isinstance(expected, tuple | list) and not isinstance(expected, torch.Size):
        for ours, theirs in zip(got, expected, strict=True):
            assert_identical(ours, theirs)
    elif isinstance(expected, torch.Tensor):
        assert torch.equal(got, expected) and got.dtype == expected.dtype
        assert type(got) is type(expected)
    else:
        assert np.array_equal(got, expected)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", STAY_LAZY)
def test_uses_that_need_no_values(source, name):
    got = run(source, STAY_LAZY[name], is_lazy=True)
    assert floats_of(got)
    assert_identical(got, run(source, STAY_LAZY[name], is_lazy=False))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", NEED_VALUES)
def test_other_uses_get_the_same_bits(source, name):
    use = NEED_VALUES[name]
    assert_identical(run(source, use, is_lazy=True), run(source, use, is_lazy=False))


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (RuntimeError, lambda image: erase(image, torch.ones(2, 2, 2))),
        (RuntimeError, lambda image: torch.stack([image, usual()(picture(0, side=5))])),
        (IndexError, lambda image: torch.stack([image])[1]),
        (ValueError, lambda image: v1.Normalize(MEAN, (1, 0, 1))(v1.ToTensor()(picture(0)))),
        (RuntimeError, lambda image: v1.Normalize(MEAN[:2], STD[:2])(v1.ToTensor()(picture(0)))),
        (TypeError, lambda image: v1.ToTensor()(image)),
    ],
)
def test_mistakes_raise_what_they_always_did(error, misuse):
    for is_lazy in (False, True):
        with pytest.raises(error):
            run("v1", misuse, is_lazy=is_lazy)


def assigned_as_data(image):
    other = torch.zeros(3, 12, 14)
    other.data = image
    return other.sum()


@pytest.mark.parametrize("use", [assigned_as_data, torch.utils.dlpack.to_dlpack])
def test_reading_the_memory_past_every_hook_is_an_error(use):
    with pytest.raises(RuntimeError, match=r"Use `image\.data`"):
        run("v1", use, is_lazy=True)
    run("v1", lambda image: use(image.data), is_lazy=True)


def layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


@pytest.mark.parametrize("source", SOURCES)
def test_random_chains(source):
    stayed_lazy = 0
    for seed in range(150):
        chain = partial(random_tensor_chain, seed=seed)
        got, expected = run(source, chain, is_lazy=True), run(source, chain, is_lazy=False)
        stayed_lazy += floats_of(got[-1]) is not None
        for ours, theirs in zip(got, expected, strict=True):
            assert layout(ours) == layout(theirs), seed
            assert (type(ours), ours.dtype) == (type(theirs), theirs.dtype), seed
            assert ours.double().numpy().tobytes() == theirs.double().numpy().tobytes(), seed
    assert stayed_lazy > 50


@pytest.mark.parametrize("as_tensor", [False, True])
def test_v2_steps_on_one_image_draw_and_return_as_usual(as_tensor):
    steps = [
        v2.RandomHorizontalFlip(),
        v2.RandomGrayscale(0.5),
        v2.RandomCrop(8),
        v2.ToPureTensor(),
    ]

    def results():
        torch.manual_seed(0)
        image = v2.PILToTensor()(picture(0)) if as_tensor else picture(0)
        return [np.asarray(step(image)) for step in steps * 8], torch.rand(())

    with patching.patched(patches.NORMALIZATION, Session()):
        got = results()
        with pytest.raises(TypeError, match="does not support PIL"):
            v2.Normalize(MEAN, STD)(picture(0))
    assert_identical(got, results())


def test_arithmetic_with_alpha_is_left_to_torch():
    """Its rounding depends on the loop that torch picks, which a table cannot know."""
    assert floats_of(run("v1", lambda image: image.add(0.5), is_lazy=True))
    assert not floats_of(run("v1", lambda image: image.add(0.5, alpha=2), is_lazy=True))


def test_a_chance_is_rounded_as_torch_rounds_it():
    torch.manual_seed(0)
    step, image = v2.RandomHorizontalFlip(torch.rand(1).item() + 1e-12), picture(0)
    for routes in (), patches.NORMALIZATION:
        torch.manual_seed(0)
        with patching.patched(routes, Session()):
            assert step(image) is image


STARTS = [[v1.PILToTensor()], [v2.PILToTensor()], [v2.ToImage()], [v2.ToImage(), v2.Identity()]]
CASTS = [v1.ConvertImageDtype(torch.float), v2.ConvertImageDtype(), v2.ToDtype(torch.float64)]
ENDS = [[], [v1.Normalize(MEAN, STD, True)], [v2.Normalize(MEAN, STD)], [v2.ToPureTensor()]]


@pytest.mark.parametrize("chain", [v2.Compose, lambda steps: partial(reduce, _call, steps)])
def test_every_ending_is_lazy_in_a_compose_and_step_by_step(chain):
    for start, cast, end in product(STARTS, CASTS, ENDS):
        transform = chain([*start, cast, *end])
        with patching.patched(patches.ALL, Session()):
            got = transform(picture(1))
        assert floats_of(got)
        expected = transform(picture(1))
        assert_identical(got, expected)
        assert got.stride() == expected.stride()


def _call(image, step):
    return step(image)
