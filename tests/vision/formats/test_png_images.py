"""PNG files and their masks become lazy images, which behave as Pillow's own."""

import io
import pickle
import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from prefetch import optimize
from prefetch.vision.formats.png import Png
from tests.vision.formats.png_files import chunks_of, file_of, png
from tests.vision.formats.test_png import BADLY_WRITTEN, SIZE, STREAM
from tests.vision.images.support import assert_same, encode, is_lazy, odd_files, optimized, photo

NEAREST = InterpolationMode.NEAREST
MASK = photo().quantize(20)
FILES = {
    **{
        name: odd_files()[f"png-{name}"]
        for name in ("gray", "colour-key", "palette", "palette-alpha", "alpha", "late-text")
    },
    "alpha for each index": encode(MASK, "PNG", transparency=bytes(range(20)), dpi=(9, 9)),
    "no palette": file_of(c for c in chunks_of((120, 30), "P", STREAM) if c[0] != b"PLTE"),
}
STEPS = {
    "copy": lambda image: image.copy(),
    "crop": lambda image: image.crop((3, 4, 30, 20)),
    "crop past the edge": lambda image: image.crop((-3, 4, 200, 20)),
    "flip": ImageOps.mirror,
    "turn": lambda image: image.rotate(90, expand=True),
    "expand": lambda image: ImageOps.expand(image, (0, 1, 5, 7), 255),
    "resize": lambda image: image.resize((50, 111), Image.NEAREST),
}
for name, F in {"v1": v1, "v2": v2}.items():
    STEPS |= {
        f"{name} crop": lambda image, F=F: F.crop(image, 2, 3, 90, 20),
        f"{name} centre crop": lambda image, F=F: F.center_crop(image, [99, 20]),
        f"{name} flips": lambda image, F=F: F.vflip(F.hflip(image)),
        f"{name} pad": lambda image, F=F: F.pad(image, [1, 2, 3, 4], 255),
        f"{name} reflect": lambda image, F=F: F.pad(image, [3], padding_mode="reflect"),
        f"{name} resize": lambda image, F=F: F.resized_crop(image, 1, 2, 20, 30, [41, 17], NEAREST),
    }


@pytest.fixture(autouse=True)
def small_files_too(monkeypatch):
    monkeypatch.setattr("prefetch.vision.formats.png._MIN_BYTES", 0)


def load(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def assert_same_colours(ours, plain):
    assert_same(ours, plain)
    assert (ours.palette and ours.palette.getdata()) == (plain.palette and plain.palette.getdata())
    assert_same(ours.convert("RGBA"), plain.convert("RGBA"))


@pytest.mark.parametrize("file", FILES)
def test_masks_stay_lazy(file):
    for name, step in STEPS.items():
        plain = step(step(load(FILES[file])))
        with optimized():
            ours = step(step(load(FILES[file])))
            assert np.array_equal(np.array(ours), np.array(plain))
            assert torch.equal(v1.pil_to_tensor(ours), v1.pil_to_tensor(plain))
            assert torch.equal(v1.to_tensor(ours), v1.to_tensor(plain))
            assert is_lazy(ours) or (file == "alpha" and "resize" in name), name
            assert_same_colours(ours, plain)


def repainted(image, *palette):
    image.putpalette(*palette)
    return image


def with_a_new_colour(image):
    return image.palette.getcolor((1, 2, 3)) and image


OTHER_USES = {
    "putpalette": lambda image: repainted(image, bytes(range(60))),
    "putpalette with alpha": lambda image: repainted(image, bytes(range(80)), "RGBA"),
    "a new colour": with_a_new_colour,
    "apply_transparency": lambda image: image.apply_transparency() or image,
    "convert": lambda image: image.convert(),
    "to gray": lambda image: image.convert("L"),
    "bicubic": lambda image: image.resize((31, 90)),
    "expand by a colour": lambda image: ImageOps.expand(image, 2, "red"),
    "rotate": lambda image: image.rotate(9, fillcolor=3),
    "point": lambda image: image.point(lambda index: index // 2),
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "save": lambda image: load(encode(image, "PNG")),
}


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
@pytest.mark.parametrize("file", ["palette", "palette-alpha", "alpha for each index"])
@pytest.mark.parametrize("use", OTHER_USES)
def test_other_uses_of_a_palette_image(file, use):
    def program():
        mask = load(FILES[file])
        before = ImageOps.flip(mask)
        changed = OTHER_USES[use](mask)
        return before, ImageOps.expand(ImageOps.mirror(changed), 2), changed, mask

    expected = program()
    with optimized():
        assert is_lazy(load(FILES[file]))
        for ours, plain in zip(program(), expected, strict=True):
            assert_same_colours(ours, plain)


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_dropping_alpha_stays_lazy(mode):
    plain = load(FILES["alpha"]).convert(mode).resize((40, 30))
    with optimized():
        ours = Image.open(io.BytesIO(FILES["alpha"])).convert(mode).resize((40, 30))
        assert is_lazy(ours)
        assert_same(ours, plain)


def test_loading_leaves_pillows_state():
    late = [(b"tEXt", b"date\0today"), (b"prIv", b"x")]
    for after in (), late:
        data = png(SIZE, "RGB", STREAM, before=[(b"tEXt", b"a\0b")], after=after)
        plain = load(data)
        with optimized():
            ours = load(data)
            for name in ("text", "info", "private_chunks", "png", "tile", "fp"):
                assert getattr(ours, name) == getattr(plain, name)
            assert is_lazy(ours)


def test_pillow_decodes_small_files(monkeypatch):
    monkeypatch.undo()
    with optimized():
        images = photo(32, 32), photo(128, 128), MASK, MASK.resize((500, 375))
        assert [is_lazy(load(encode(image, "PNG"))) for image in images] == [False, True] * 2


def test_a_flipped_bit_raises_from_load():
    data = bytearray(FILES["gray"])
    data[-30] ^= 1
    with optimized(), pytest.raises(OSError, match="broken data stream"):
        load(data)


def test_a_badly_written_stream_raises_when_its_pixels_are_used():
    with optimized():
        image = load(png(SIZE, "RGB", BADLY_WRITTEN["bad block"][0]))
        with pytest.raises(OSError, match="broken data stream"):
            np.array(image)
        del image  # The end of the batch would decode it again.


class Segmentation(Dataset):
    def __init__(self, folder, mask_to_tensor):
        self.folder, self.mask_to_tensor = folder, mask_to_tensor
        for index in range(8):
            image = photo(120, 200, seed=index)
            mask = image.quantize(20)
            image.save(folder / f"{index}.png")
            (mask if index % 2 else mask.convert("L")).save(folder / f"{index}-mask.png")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = Image.open(self.folder / f"{index}.png").convert("RGB")
        mask = Image.open(self.folder / f"{index}-mask.png")
        width, top = torch.randint(60, 240, ()).item(), torch.randint(10, ()).item()
        pair = v1.resize(image, width), v1.resize(mask, width, NEAREST)
        image, mask = (
            v1.crop(v1.pad(v1.hflip(x), [0, 0, 20, 0], 255), top, 0, 30, 80) for x in pair
        )
        return v1.to_tensor(image), self.mask_to_tensor(mask)


def epoch(loader):
    torch.manual_seed(0)
    return list(loader)


@pytest.mark.parametrize("mask_to_tensor", [np.array, v1.pil_to_tensor, v1.to_tensor])
@pytest.mark.parametrize("cache", [False, True])
def test_a_segmentation_loader(tmp_path, monkeypatch, mask_to_tensor, cache):
    monkeypatch.setattr("prefetch.file_versions.SETTLED_NS", -1)
    decode, bottoms = Png.decode, []

    def record(self, box, scale):
        bottoms.append(box[3])
        return decode(self, box, scale)

    monkeypatch.setattr(Png, "decode", record)
    plain = DataLoader(Segmentation(tmp_path, mask_to_tensor), 4)
    with optimize(plain, "cpu", cache=cache) as ours:
        for _ in range(2):
            bottoms.clear()
            torch.testing.assert_close(epoch(ours), epoch(plain), rtol=0, atol=0)
    if cache:
        assert bottoms == []
    else:
        assert len(bottoms) == 16 and max(bottoms) < 100


def test_images_and_masks_get_the_threads(tmp_path, monkeypatch):
    decode, helped, has_all = Png.decode, set(), threading.Event()

    def record(self, box, scale):
        if threading.current_thread().name.startswith("prefetch-images"):
            helped.add(self.mode)
            if helped > {"RGB"}:
                has_all.set()
        else:
            has_all.wait(30)  # Or the loading thread might take them all.
        return decode(self, box, scale)

    monkeypatch.setattr(Png, "decode", record)
    with optimize(DataLoader(Segmentation(tmp_path, v1.to_tensor), 8), "cpu", threads=2) as ours:
        epoch(ours)
    assert has_all.is_set()
