"""Crops, flips, padding and resizing of uint8 tensors are recorded, with torch's bits."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from prefetch import optimize
from prefetch.vision import kernels
from prefetch.vision.floats.table import PLANAR
from prefetch.vision.formats.jpeg import Jpeg
from prefetch.vision.patches import tensors
from prefetch.vision.plan import TORCH_FILTERS, Resize
from tests.vision.datasets import assert_equal, seeded_epoch
from tests.vision.images.support import encode, exif, optimized, photo
from tests.vision.pipelines import folder

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

MODES = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
# On some processors, torchvision's bilinear resize goes through floats, and is left to it.
RECORDED = MODES[not F._geometry._do_native_uint8_resize_on_cpu(MODES[0])]
STARTS = {
    "decode_image": lambda path: decode_image(path, "RGB", apply_exif_orientation=True),
    "unchanged": decode_image,
    "Image": lambda path: tv_tensors.Image(decode_image(path)),
    "ToImage": lambda path: v2.ToImage()(Image.open(path).convert("RGB")),
    "contiguous": lambda path: decode_image(path).contiguous()[None],
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, image = tmp_path_factory.mktemp("files"), photo(200, 150)
    files = encode(image), encode(image, exif=exif(6)), encode(image.convert("L"))
    for number, data in enumerate((*files, encode(image, "PNG"))):
        (folder / f"{number}.jpg").write_bytes(data)
    return sorted(map(str, folder.iterdir()))


def random_step(draw, image):
    height, width = image.shape[-2:]
    size = [draw.randint(1, 90), draw.randint(1, 90)]
    corner = draw.randint(-3, height - 1), draw.randint(-3, width - 1)
    margins = [draw.randint(0, min(height, width) - 1) for _ in range(4)]
    mode = draw.choice(["constant", "edge", "reflect", "symmetric"])
    steps = (
        lambda: F.resize(image, size, draw.choice(MODES)),
        lambda: F.resize(image, [size[0] + 20], draw.choice(MODES), 300),
        lambda: F.resize(image, size, antialias=False),
        lambda: F.resize(image, size, InterpolationMode.NEAREST),
        lambda: F.resized_crop(image, *(max(at, 0) for at in corner), 40, 30, size),
        lambda: F.crop(image, *corner, size[0] + 4, size[1] + 4),
        lambda: F.center_crop(image, size),
        lambda: F.pad(image, margins, draw.choice([0, 9]) * (mode == "constant"), mode),
        lambda: F.horizontal_flip(image),
        lambda: F.vertical_flip(image),
        lambda: image[..., ::2, :],
        lambda: image[..., -1:, :, :],
        lambda: image.clone(),
        lambda: F.erase(image, 0, 0, 1, 1, torch.tensor(5)),
    )
    return draw.choice(steps)()


def program(seed, start, paths):
    draw = random.Random(seed)
    images = [start(draw.choice(paths))]
    for _ in range(draw.randint(1, 5)):
        images.append(random_step(draw, draw.choice(images[-2:])))
    images.append(draw.choice([lambda x: x / 255, v2.ToDtype(torch.float32, True)])(images[-1]))
    if draw.random() < 0.3:  # which its views must show, and nothing else
        draw.choice(images[:-1]).add_(1)
    kept = draw.sample(images, 2)
    strides = [[s for s, side in zip(x.stride(), x.shape, strict=True) if side > 1] for x in kept]
    return [(type(x), x.shape, x.numpy().tobytes()) for x in kept], strides


@pytest.mark.parametrize("start", STARTS)
def test_random_programs_give_torchs_values_and_strides(start, paths):
    for seed in range(200):
        plain = program(seed, STARTS[start], paths)
        with optimized():
            assert program(seed, STARTS[start], paths) == plain, seed


FORMS = {
    "floats": lambda image: image / 255,
    "subclass": tv_tensors.Image,
    "batch": lambda image: image[None],
    "stack": lambda image: torch.stack([image, image]),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_other_forms_of_an_image_give_torchs_result(form, paths):
    def results():
        steps = (
            partial(F.resize_image, size=[31, 47], interpolation=RECORDED),
            partial(F.pad_image, padding=[3]),
        )
        found = [step(form(decode_image(paths[0]))) for step in steps]
        return [(type(x), x.numpy().strides[-3:], x.numpy().tobytes()) for x in found]

    plain = results()
    with tv_tensors.set_return_type("TVTensor"):
        wrapped = results()
    with optimized():
        assert results() == plain
        with tv_tensors.set_return_type("TVTensor"):
            assert results() == wrapped


@pytest.mark.parametrize("mode", TORCH_FILTERS)
def test_the_kernel_has_torchs_bits_or_declines(mode):
    draw, kernel, declined = np.random.default_rng(0), kernels.find(Resize), 0
    for _ in range(300):
        old, (height, width) = (
            draw.integers(2, 400, 2),
            draw.choice([2, 33, 64, 224, 257], 2).tolist(),
        )
        pixels = draw.choice(np.uint8([0, 255, 17, 200]), (*old, 3)).transpose(2, 0, 1)
        batch = torch.from_numpy(pixels)[None]
        plain = torch.nn.functional.interpolate(batch, (height, width), mode=mode, antialias=True)
        window = width // 3, height // 2, width, height
        ours = kernel(pixels, Resize((width, height), TORCH_FILTERS[mode], None, window))
        declined += ours is None
        assert ours is None or np.array_equal(ours, plain[0, :, window[1] :, window[0] :])
    assert declined < 60


@pytest.mark.parametrize("start", ["decode_image", "Image", "ToImage"])
@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomResizedCrop(20, (0.05, 0.1), interpolation=RECORDED), v2.RandomHorizontalFlip(1)],
        [v2.Resize(100, MODES[1]), v2.CenterCrop(20)],
        [v2.RandomVerticalFlip(1), v2.RandomCrop(30, padding=4)],
    ],
)
def test_a_crop_reaches_the_decoder(start, steps, paths, monkeypatch):
    def decode(self, box, scale):
        if self.size == (200, 150):
            areas.append((box[2] - box[0]) * (box[3] - box[1]))
        return original(self, box, scale)

    areas, original = [], Jpeg.decode
    monkeypatch.setattr(Jpeg, "decode", decode)
    torch.manual_seed(0)
    with optimized():
        v2.Compose([*steps, v2.ToDtype(torch.float32, True)])(STARTS[start](paths[0])).sum()
    assert len(areas) == 1 and areas[0] < 200 * 150 / 8


@pytest.mark.parametrize(
    "ending", [[], [v2.ToDtype(torch.float32, True), v2.Normalize([0.5], [2])]]
)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"collate_fn": list}])
@pytest.mark.parametrize("cache", [False, True])
def test_a_loader_gives_the_plain_batches(photo_root, device, ending, options, cache):
    steps = v2.Compose(
        [v2.RandomResizedCrop(24, interpolation=RECORDED), v2.RandomHorizontalFlip(), *ending]
    )
    plain = DataLoader(folder(photo_root, steps), 4, **options)
    plain.dataset.loader = STARTS["decode_image"]
    with optimize(plain, device, threads=2, cache=cache) as ours:
        for _ in range(2):
            assert_equal(seeded_epoch(ours), seeded_epoch(plain))
        assert ours.stats.paths["resize"].startswith("on")


def test_the_default_image_processor_keeps_a_file_lazy(paths):
    transformers = pytest.importorskip("transformers", "5")
    vit = transformers.ViTImageProcessor(resample=Image.Resampling[RECORDED.name])
    for processor in (vit, transformers.CLIPImageProcessor()):

        def process(processor=processor):
            images = [Image.open(path).convert("RGB") for path in paths]
            return processor(images, return_tensors="pt")["pixel_values"]

        plain = process()
        with optimized() as report:
            ours = process()
            assert not report.paths["decode", True, "isal"]
            assert torch.equal(ours, plain) and ours.stride() == plain.stride()
        assert report.paths["resize", True, ""]


def test_threads_may_share_a_tensor_while_it_turns_real(paths):
    def crops(image):
        return [image[:, top : top + 9].shape for top in range(8)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with optimized(), ThreadPoolExecutor(1) as pool:
            for _ in range(300):
                shapes = pool.submit(crops, image := decode_image(paths[0]))
                assert image.sum() and set(shapes.result()) == {(3, 9, 200)}
    finally:
        sys.setswitchinterval(interval)


def test_a_resize_with_other_values_fails_its_probe():
    def other_resize(*arguments):
        return F.resize_image(*arguments) | 1

    for resize, is_recorded in ((F.resize_image, True), (other_resize, False)):
        order = tensors._order_after(PLANAR, False, 3, tensors._probe_resize, resize, RECORDED)
        assert (order is not None) == is_recorded
