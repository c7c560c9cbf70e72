"""What the archives in this folder hold, and how they were written.

With a release's package beside this folder: `python -m tests.releases.cases ARCHIVE`. `--cache`
adds a kept cache, with the images that it was filled from. Never write an archive anew.
"""

import contextlib
import io
import json
import os
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T
from torchvision.datasets import FakeData

import prefetch
from prefetch import PrefetchLoader, augment, normalize_on_device, optimize

FLOATS = [T.ToTensor(), T.Normalize((0.5, 0.4, 0.3), (0.2, 0.25, 0.3))]
TRAINING = T.Compose([T.RandomResizedCrop(12), T.RandomHorizontalFlip(), *FLOATS])
VALIDATION = T.Compose([T.Resize(14), T.CenterCrop(12), *FLOATS])


class Named(PrefetchLoader):
    def __init__(self, *arguments, name, **options):
        super().__init__(*arguments, **options)
        self.name = name


def plain(**options):
    return DataLoader(FakeData(6, (3, 20, 24), transform=VALIDATION), 2, **options)


def timms():
    from timm.data import create_loader

    dataset = FakeData(6, (3, 20, 24))
    return create_loader(dataset, (3, 12, 12), 2, num_workers=0, device=torch.device("cpu"))


LOADERS = {
    "wrapped": lambda folder: PrefetchLoader(plain(), "cpu", depth=3, seed=5),
    "subclass": lambda folder: Named(plain(), "cpu", name="mine", depth=3),
    "default": lambda folder: optimize(plain(), "cpu", depth=3),
    "exact": lambda folder: optimize(plain(num_workers=1), "cpu", fidelity="exact", depth=3),
    "close": lambda folder: optimize(plain(), "cpu", fidelity="close", depth=3),
    "draft": lambda folder: optimize(plain(), "cpu", fidelity="draft", depth=3),
    "temporary": lambda folder: optimize(plain(), "cpu", cache=True, cache_size="3MB", depth=3),
    "kept": lambda folder: optimize(plain(), "cpu", cache=folder, cache_size="2MB", depth=3),
    "half": lambda folder: optimize(plain(), "cpu", dtype=torch.half, depth=3),
    "timm": lambda folder: optimize(timms(), depth=3),
    "strict": lambda folder: normalize_on_device(
        plain(), "cpu", dtype=torch.half, channels_last=True, depth=3
    ),
}


def shuffled():
    return optimize(plain(shuffle=True, generator=torch.Generator().manual_seed(5)), "cpu")


class Files(Dataset):
    def __init__(self, paths, read):
        self.paths, self.read = sorted(paths), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.read(self.paths[index])


def _imread(path):
    import cv2

    return cv2.imread(str(path))


def _imdecode(path):
    import cv2

    return cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_COLOR)


def _decode_image(path):
    from torchvision.io import decode_image, read_file

    return decode_image(read_file(str(path)))


READERS = {
    "training": lambda path: TRAINING(Image.open(path).convert("RGB")),
    "validation": lambda path: VALIDATION(Image.open(path).convert("RGB")),
    "bytes": lambda path: TRAINING(Image.open(io.BytesIO(path.read_bytes())).convert("RGB")),
    "imread": _imread,
    "imdecode": _imdecode,
    "decode_image": _decode_image,
}


def reading(name, folder):
    dataset = Files((folder / name).iterdir(), READERS[name])
    dataset[0]  # imports the reader's library, which is patched from the next batch on
    return DataLoader(dataset, 2)


def library_versions():
    """The parts of the cache's keys that name versions, as 607bfb9 spells them."""
    import cv2
    import PIL.features
    import simplejpeg
    import torchvision

    codecs = " ".join(str(PIL.features.version(n)) for n in ("libjpeg_turbo", "jpg", "webp"))
    return [
        f"Pillow {PIL.__version__} {codecs}, simplejpeg {simplejpeg.__version__}",
        f"OpenCV {cv2.__version__}",
        f"torchvision {torchvision.__version__}",
    ]


def _write_pickles(archive, folder):
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):  # the reader puts its own folder in the place of this one
            is_inside = isinstance(value, str) and value.startswith(f"{folder}/")
            return os.path.relpath(value, folder) if is_inside else None

    def add(name, value):
        Pickler(file := io.BytesIO()).dump(value)
        archive.writestr(f"pickles/{name}", file.getvalue())

    for name, make in LOADERS.items():
        add(f"{name} unused", loader := make(folder / "kept"))
        list(loader)
        add(f"{name} used", loader)
        add(f"{name} stats", loader.stats)
    add("threads", optimize(plain(), "cpu", threads=3, skip_unreadable=4))
    with contextlib.suppress(ValueError):  # Releases after 0cd72e8 refuse it.
        add("size without a cache", optimize(plain(), "cpu", cache_size="1GB", depth=3))
    list(loader := LOADERS["kept"](folder / "kept"))
    add("figures", loader.stats.total)
    add("ranks", loader.stats.gather())
    add("cache figures", loader.stats.cache)
    with prefetch.Timer("cpu") as timer:
        normalize = prefetch.Normalize((0.5, 0.4, 0.3), 0.25, dtype=torch.half, channels_last=True)
        normalize(torch.zeros(1, 3, 2, 2, dtype=torch.uint8))
    add("timer", timer)
    add("normalize", normalize)
    add("flip", augment.RandomHorizontalFlip(1.0))
    add("crop", augment.RandomCrop(8))
    add("erase", augment.RandomErasing(1.0))

    batches = iter(loader := shuffled())
    next(batches)
    add("state", (loader.state_dict(), [labels.tolist() for _, labels in [*batches, *loader]]))


def _write_cache(archive, folder):
    from prefetch.vision.cache import entry

    keys, key_of = {}, entry.key_of

    def recorded(origin, recipe):
        is_file = origin.name.startswith(os.fsencode(folder))
        path = os.path.relpath(os.fsdecode(origin.name), folder) if is_file else None
        key = key_of(origin, recipe)
        keys[key.hex()] = {"recipe": recipe, "path": path}
        return key

    random = np.random.default_rng(0)
    for name in READERS:
        (folder / name).mkdir()
        for file in ("a.jpg", "b.png"):
            small = Image.fromarray(random.integers(0, 256, (3, 4, 3), np.uint8))
            small.resize((24, 20)).save(folder / name / file)
            archive.write(folder / name / file, f"{name}/{file}")
        with mock.patch.object(entry, "key_of", recorded):
            list(optimize(reading(name, folder), "cpu", cache=folder / "cache"))
    for path in sorted((folder / "cache").rglob("*")):
        if path.is_file() and path.suffix != ".lease":
            archive.write(path, path.relative_to(folder))
    archive.writestr("keys.json", json.dumps({"versions": library_versions(), "keys": keys}))


if __name__ == "__main__":
    from tests.releases import cases  # so that the pickles name this module, and not `__main__`

    with (
        zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        cases._write_pickles(archive, Path(folder))
        if "--cache" in sys.argv:
            cases._write_cache(archive, Path(folder))
