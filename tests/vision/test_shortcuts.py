"""A shortcut gives the plain loader's result, or it does not apply."""

import io
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, default_collate
from torch.utils.dlpack import to_dlpack
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import _functional_pil, _functional_tensor, functional, v2

from prefetch import enable, optimize
from prefetch.vision.floats.tensor import floats_of
from prefetch.vision.patches import torchvision as steps
from tests.vision.datasets import (
    MEAN,
    STD,
    Pictures,
    assert_equal,
    loader_of,
    picture,
    seeded_epoch,
    usual,
)
from tests.vision.images.support import assert_same, encode, is_lazy, optimized, photo

PHOTO = encode(photo())


def opened(index=0):
    return Image.open(io.BytesIO(PHOTO)).convert("RGB")


def assert_as_plain(loader):
    ours = optimize(loader, "cpu")
    assert_equal(seeded_epoch(ours), seeded_epoch(loader))
    return ours


def test_timms_to_tensor_has_its_own_layout():
    from timm.data.transforms import ToTensor

    assert_as_plain(
        loader_of(Pictures(v1.Compose([ToTensor(), lambda x: x + torch.randn_like(x)])))
    )


def test_a_class_with_a_known_name_is_not_taken_for_that_class():
    def __call__(self, image):
        return functional.to_tensor(image).flip(0)

    impostor = type("ToTensor", (), {"__call__": __call__, "__module__": v1.ToTensor.__module__})
    assert_as_plain(loader_of(Pictures(v1.Compose([impostor(), v1.Normalize(MEAN, STD)]))))


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize(
    "form",
    [
        lambda mean: nn.Parameter(torch.full((3,), mean), requires_grad=False),
        lambda mean: torch.full((3,), mean),
        lambda mean: np.full(3, mean),
        lambda mean: [np.float32(mean)] * 3,
    ],
)
def test_each_mean_gets_its_own_table(library, form):
    for mean in (0.25, 0.75):
        normalize = library.Normalize(MEAN, STD)
        normalize.mean = form(mean) if library is v1 else list(form(mean))
        ours = assert_as_plain(loader_of(Pictures(v1.Compose([v1.ToTensor(), normalize]))))
        assert ours.stats.paths["normalization"].startswith("on")


def test_constants_that_are_equal_but_compute_otherwise_get_their_own_tables():
    for factor in (0.0, -0.0, 0, False):
        loader = loader_of(Pictures(v1.Compose([v1.ToTensor(), partial(torch.mul, other=factor)])))
        ours, plain = next(iter(optimize(loader, "cpu")))[0], next(iter(loader))[0]
        assert torch.equal(ours.signbit(), plain.signbit())


def test_the_class_of_a_result_follows_set_return_type():
    def kinds():
        cast = partial(v2.functional.to_dtype_image, scale=True)
        for setting in ("Tensor", "TVTensor"):
            with tv_tensors.set_return_type(setting):
                yield isinstance(cast(v2.ToImage()(opened())), tv_tensors.Image)

    with optimized():
        ours = list(kinds())
    assert ours == list(kinds())


def flipped(value):
    if isinstance(value, torch.Tensor):
        return value.flip(-2)
    return Image.fromarray(np.asarray(value)[::-1]) if isinstance(value, Image.Image) else value


V1_STEPS = usual(
    v1.Resize(60),
    v1.CenterCrop(56),
    v1.RandomResizedCrop(40),
    v1.RandomHorizontalFlip(1),
    v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
    v1.RandomGrayscale(1),
    ImageOps.autocontrast,
)
V2_STEPS = v2.Compose(
    [v2.ColorJitter(0.4, 0.4), v2.ToImage(), v2.ColorJitter(0.4), v2.ToDtype(torch.float32, True)]
)
SKIPPED = [
    *(
        (functional, name, V1_STEPS)
        for name in ("resize", "to_tensor", "normalize", "resized_crop")
    ),
    *((functional, name, V1_STEPS) for name in ("center_crop", "crop", "hflip", "adjust_hue")),
    *((functional, name, V1_STEPS) for name in ("adjust_contrast", "rgb_to_grayscale")),
    *((_functional_pil, name, V1_STEPS) for name in ("resize", "crop", "adjust_brightness")),
    (_functional_tensor, "normalize", V1_STEPS),
    *(
        (Image.Image, name, V1_STEPS)
        for name in ("resize", "crop", "transpose", "convert", "point")
    ),
    (Image, "blend", V1_STEPS),
    (ImageEnhance._Enhance, "enhance", V1_STEPS),
    (v1.RandomResizedCrop, "get_params", V1_STEPS),
    (torch, "randint", V1_STEPS),
    (torch, "stack", V1_STEPS),
    (v2.functional, "adjust_contrast", V2_STEPS),
    (v2.functional._type_conversion, "pil_to_tensor", V2_STEPS),
]


@pytest.mark.parametrize(
    ("owner", "name", "transform"), SKIPPED, ids=[f"{o.__name__}.{n}" for o, n, _ in SKIPPED]
)
def test_the_programs_own_patch_runs(monkeypatch, owner, name, transform):
    def patch(*arguments, **options):
        calls.append(name)
        result = original(*arguments, **options)
        return result if name == "randint" else flipped(result)

    loader = loader_of(Pictures(transform, read=opened, length=2))
    ours = assert_as_plain(loader)  # so that the patch comes after ours has been found
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, staticmethod(patch) if name == "get_params" else patch)
    if owner is v2.functional:  # It finds its kernels by the function.
        registry = v2.functional._utils._KERNEL_REGISTRY
        kernels = {
            kind: lambda *a, k=k, **o: calls.append(name) or flipped(k(*a, **o))
            for kind, k in registry[original].items()
        }
        monkeypatch.setitem(registry, patch, kernels)
    expected, count = seeded_epoch(loader), len(calls)
    assert_equal(seeded_epoch(ours), expected)
    assert len(calls) == 2 * count > 0
    monkeypatch.undo()
    with optimized():
        assert is_lazy(v1.Resize(9)(opened()))


def test_a_subclass_of_image_keeps_its_methods():
    class Marked(Image.Image):
        def resize(self, *arguments, **options):
            return ImageOps.invert(super().resize(*arguments, **options))

    def run():
        image = opened()
        image.__class__ = Marked
        return v1.Resize(9)(image)

    with optimized():
        ours = run()
    assert_same(ours, run())


@pytest.mark.parametrize(
    "change",
    [
        Image.Image.close,
        lambda image: image.thumbnail((9, 9)),
        lambda image: image.paste(7, (0, 0, 2, 2)),
    ],
)
@pytest.mark.parametrize("is_read_later", [False, True])
def test_what_load_returns_keeps_its_pixels(change, is_read_later):
    def run():
        image = Image.open(io.BytesIO(PHOTO))
        pixels = image.load()
        change(image)
        return pixels if is_read_later else {(1, 1): pixels[1, 1]}

    with optimized():
        ours = run()
    assert ours[1, 1] == run()[1, 1]


def is_plain(x):
    return type(x) is torch.Tensor


class Branching(nn.Module):
    def forward(self, x):
        return self.choose(x)

    def choose(self, x):
        return x + 1 if x.__class__ is torch.Tensor else x


def with_data(x):
    other = torch.zeros(x.shape)
    other.data = x
    return other


OBSERVERS = {
    "type": lambda x: x + 1 if type(x) is torch.Tensor else x,
    "helper": lambda x: x + is_plain(x),
    "method": Branching(),
    "made anew": lambda x: Branching()(x),
    "nested": v1.RandomApply([v1.Lambda(partial(Branching()))], 1),
    "dlpack": lambda x: torch.from_dlpack(to_dlpack(x)),
    "dlpack by its module": lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "data": with_data,
}


@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.parametrize("place", ["step", "dataset", "collate_fn"])
def test_code_that_could_tell_gets_a_real_tensor(name, place):
    step, dataset, collate = OBSERVERS[name], Pictures(), None
    if place == "step":
        dataset.transform = v1.Compose([v1.ToTensor(), step])
    elif place == "dataset":
        dataset.sample = lambda dataset, index: step(dataset.transform(picture(index)))
    else:
        collate = lambda samples: default_collate([step(image) for image, _ in samples])  # noqa: E731
    ours = assert_as_plain(loader_of(dataset, collate_fn=collate))
    assert "could tell" in ours.stats.paths["normalization"]


def test_code_that_cannot_tell_keeps_the_lazy_tensor():
    def step(x):
        assert type(x) is not list and type(x) == torch.Tensor  # noqa: E721
        return x * 2 if type(x).__name__ == "Tensor" else x

    ours = assert_as_plain(loader_of(Pictures(v1.Compose([v1.ToTensor(), step]))))
    assert ours.stats.paths["normalization"].startswith("on")


def test_a_new_transform_is_inspected_in_its_first_epoch():
    loader = loader_of(Pictures())
    ours = assert_as_plain(loader)
    loader.dataset.transform = v1.Compose([v1.ToTensor(), OBSERVERS["type"]])
    assert_equal(seeded_epoch(ours), seeded_epoch(loader))


def test_a_uint8_tensor_waits_for_the_pool_until_it_is_cast():
    with optimized():
        image = v2.ToImage()(opened().resize((9, 9)))
        assert floats_of(image) is None and floats_of(image, or_uint8=True)
        assert floats_of(v2.ToDtype(torch.float32, True)(image))


def test_a_probe_leaves_the_global_generator_to_other_threads():
    def handler(original, image):
        other = threading.Thread(target=lambda: draws.append(torch.rand(1)))
        other.start(), other.join()
        return original(image)

    def original(image):
        return torch.rand(1).item()

    draws = []
    torch.manual_seed(0)
    with optimized():
        draws.append(torch.tensor([steps._probed(lambda: [(None,)])(handler)(original, None)]))
    torch.manual_seed(0)
    assert draws == [torch.rand(1) for _ in range(3)]


def test_under_a_mode_torchvision_makes_its_own_draws():
    """`set_default_device` is such a mode, and sends the draws to that device's generator."""

    class Redirect(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return torch.zeros(1) if func is torch.rand else func(*args, **kwargs or {})

    before = torch.get_rng_state()
    with optimized(), Redirect():
        ours = v1.RandomHorizontalFlip(0.001)(opened())
    assert_same(ours, ImageOps.mirror(opened()))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.gpu
@pytest.mark.parametrize("step", [v1.Resize(9), v1.RandomResizedCrop(9), v1.RandomHorizontalFlip()])
def test_the_default_devices_generator_gets_the_plain_draws(step):
    def run():
        torch.manual_seed(0)
        with torch.device("cuda"):
            image = step(opened())
        return image.tobytes(), torch.cuda.get_rng_state().tolist(), torch.get_rng_state().tolist()

    with optimized():
        ours = run()
    assert ours == run()


@dataclass
class Rows:
    images: torch.Tensor


class Batched(Pictures):
    def __getitems__(self, indices):
        return Rows(torch.stack([self[index][0] for index in indices]))


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_may_return_anything(workers):
    loader = loader_of(Batched(), collate_fn=lambda rows: rows.images, num_workers=workers)
    assert_as_plain(loader)
    with enable() as scope:
        found = seeded_epoch(loader)
    assert_equal(found, seeded_epoch(loader))
    assert not scope.is_idle


def test_under_enable_a_batch_may_contain_itself():
    def collate(samples):
        batch = [default_collate(samples)[0]]
        batch.append(batch)
        return batch

    loader = DataLoader(Pictures(), 8, collate_fn=collate)
    with enable() as scope:
        (found,) = loader
    assert_equal(found[0], next(iter(loader))[0])
    assert found[1] is found and not scope.is_idle


class Arrays(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        import cv2

        image = cv2.imdecode(np.frombuffer(PHOTO, np.uint8), cv2.IMREAD_COLOR)
        return image[index:], torch.full([20_000], index)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kept", [(), "*.0"])
def test_arrays_stay_arrays(device, workers, kept):
    loader = DataLoader(Arrays(), 2, collate_fn=list, num_workers=workers)
    for ours, plain in zip(list(optimize(loader, device, keep_on_cpu=kept)), loader, strict=True):
        for (array, tensor), (plain_array, plain_tensor) in zip(ours, plain, strict=True):
            assert type(array) is np.ndarray
            assert array.flags.writeable
            assert np.array_equal(array, plain_array)
            assert tensor.device == device
            assert torch.equal(tensor.cpu(), plain_tensor)


def test_an_array_that_the_source_refills_keeps_its_values(device):
    def refilled():
        array = np.zeros(3)
        for value in range(4):
            array[:] = value
            yield array

    batches = list(optimize(refilled(), device))
    assert [(type(batch), batch[0]) for batch in batches] == [(np.ndarray, i) for i in range(4)]


@pytest.mark.parametrize("option", [{"dtype": torch.float16}, {"transform": lambda batch: batch}])
def test_arrays_become_tensors_for_the_devices_work(option):
    (batch,) = optimize([np.ones((2, 3, 4, 4), np.float32)], "cpu", **option)
    assert type(batch) is torch.Tensor


@dataclass
class Repacked:
    images: torch.Tensor

    def __reduce__(self):
        return Repacked, (torch.as_tensor(self.images.numpy()),)


def repacked(samples):
    return Repacked(torch.stack([image for image, _ in samples]))


def test_a_containers_own_pickling_gets_floats():
    loader = loader_of(Pictures(), num_workers=1, collate_fn=repacked)
    plain, ours = ([batch.images for batch in each] for each in (loader, optimize(loader, "cpu")))
    assert_equal(ours, plain)


def test_a_batch_keeps_its_attributes():
    def collate(samples):
        images = torch.stack([image for image, _ in samples])
        images.source = "camera"
        return images

    assert next(iter(optimize(loader_of(Pictures(), collate_fn=collate), "cpu"))).source == "camera"
