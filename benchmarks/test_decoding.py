"""Each route from a JPEG to its crop, beside Pillow and simplejpeg. See photos.py for the files."""

import io
import itertools
import statistics
import time
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from benchmarks.photos import BATCH, VALIDATION, WORKERS, photo_folder, spread
from benchmarks.test_optimize import against_unchanged
from prefetch.vision.formats.jpeg import Jpeg, PackedJpeg, library

PHOTOS, ROUNDS = 200, 5
CAMERA_SIZE, TILE = (4000, 3000), (500, 375)
ORIENTATION, QUARTER_TURN = 0x0112, 6  # EXIF's tag, and its value for a camera held upright


def photo_paths():
    return [path for path, _ in ImageFolder(photo_folder()[0]).samples]


def camera_photos(count):
    """Mosaics of 12 megapixels, as JPEG files. Every other one is upright by EXIF."""
    tiles = itertools.cycle(photo_paths())
    for number in range(count):
        mosaic, tags, file = Image.new("RGB", CAMERA_SIZE), Image.Exif(), io.BytesIO()
        for x in range(0, mosaic.width, TILE[0]):
            for y in range(0, mosaic.height, TILE[1]):
                mosaic.paste(Image.open(next(tiles)).convert("RGB").resize(TILE), (x, y))
        tags[ORIENTATION] = QUARTER_TURN if number % 2 else 1
        mosaic.save(file, "JPEG", quality=90, exif=tags)
        yield file.getvalue()


def open_upright(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")


def test_camera_photos_with_exif(race, tmp_path):
    (tmp_path / "class").mkdir()
    for number, data in enumerate(camera_photos(8)):
        (tmp_path / "class" / f"{number}.jpg").write_bytes(data)
    dataset = spread(ImageFolder(tmp_path, VALIDATION, loader=open_upright), WORKERS * BATCH)
    name = "12 MP mosaics, half of them upright by EXIF, validation"
    against_unchanged(race, name, dataset, 3, rounds=3, aim=4)


def random_crop(image):
    top, left, height, width = v1.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
    return left, top, left + width, top + height


def centre_crop(image):
    side = min(image.size) * 224 // 256
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return left, top, left + side, top + side


def patch(image):
    top, left, height, width = v1.RandomCrop.get_params(image, (512, 512))
    return left, top, left + width, top + height


def by_simplejpeg(data, box):
    library.check(data)
    return library.decode(data, box[3], 1)


def from_packed(form, box):
    header, body = form
    packed = PackedJpeg.open(header, len(body))
    start, stop = packed.span(box)
    return packed.decode(body[start:stop], box)


@pytest.mark.parametrize("crop", [random_crop, centre_crop, patch])
def test_cpu_time_of_each_route(race, crop):
    """From bytes in memory, with each route's check. Only files that the kernel takes count."""
    if crop is patch:
        files, kind = list(camera_photos(2)) * 4, "12 MP mosaics"
    else:
        files = [Path(path).read_bytes() for path in spread(photo_paths(), PHOTOS)]
        kind = photo_folder()[1]
    packings = {data: packing for data in files if (packing := Jpeg(data).pack())}
    files = [data for data in files if data in packings]
    forms = [(packings[data].header, packings[data].body.copy()) for data in files]
    torch.manual_seed(0)
    boxes = [crop(Image.open(io.BytesIO(data))) for data in files]
    routes = {
        "Pillow": (files, lambda data, box: Image.open(io.BytesIO(data)).crop(box)),
        "simplejpeg, to the last row": (files, by_simplejpeg),
        "the region decoder": (files, lambda data, box: Jpeg(data).decode(box, 1)),
        "the check alone": (files, lambda data, box: Jpeg(data)),
        "packing, with the crop": (files, lambda data, box: Jpeg(data).pack(box)),
        "the packed form": (forms, from_packed),
    }
    micros = {name: [] for name in routes}

    def run_each():
        for name, (inputs, route) in routes.items():
            start = time.thread_time()
            for each, box in zip(inputs, boxes, strict=True):
                route(each, box)
            micros[name].append(1e6 * (time.thread_time() - start) / len(boxes))

    race(run_each, rounds=ROUNDS)
    title, is_headline = f"{kind}, {crop.__name__.replace('_', ' ')}", crop is random_crop
    for name, times in micros.items():
        aim = 180 if is_headline and name == "the packed form" else None
        race.report(f"{title}, {name}: CPU µs", statistics.median(times), aim=aim)
    if is_headline:
        ratio = sum(len(header) + len(body) for header, body in forms) / sum(map(len, files))
        target = 1.5 if kind == "photos" else None
        race.report(f"{kind}, the packed form: x the files' bytes", ratio, at_most=target)
