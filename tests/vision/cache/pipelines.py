"""Small datasets of every kind that decodes, and the comparison with an uncached loader."""

import io
import random
import tarfile
from functools import partial

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

import prefetch
from tests.support import assert_same

COUNT = 8
NORMALIZE = v1.ToTensor(), v1.Normalize(0.4, 0.3)


def picture(seed, size=(80, 64)):
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size)


def write_images(folder, suffix="jpg", seed=0, size=(80, 64)):
    (folder / "class").mkdir(parents=True, exist_ok=True)
    for index in range(COUNT):
        picture(seed + index, size).save(folder / "class" / f"{index}.{suffix}")
    return folder


def files_in(folder):
    return sorted(map(str, (folder / "class").iterdir()))


def size_of_entries(store):
    return sum(entry.size for entry in store.entries())


def training(size=16):
    return v1.Compose([v1.RandomResizedCrop(size), v1.RandomHorizontalFlip(), *NORMALIZE])


def validation(size=20):
    return v1.Compose([v1.Resize(size), v1.CenterCrop(16), *NORMALIZE])


class Files(Dataset):
    def __init__(self, folder, load):
        self.files, self.load = files_in(folder), load

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.load(self.files[index])


def with_pillow(path):
    return training()(Image.open(path).convert("RGB"))


def painted_on(path):
    image = Image.open(path)
    image.paste((255, 0, 0), (0, 0, random.randrange(1, 60), random.randrange(1, 60)))
    return validation()(image)


def with_opencv(path):
    import cv2

    image = cv2.imread(path)
    image[random.randrange(64)] = 0
    return image, cv2.imread(path, cv2.IMREAD_GRAYSCALE)


def with_imdecode(path):
    import cv2

    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)


def with_torchvision(path):
    image = decode_image(path)
    image[:, random.randrange(64)] = 0
    return v2.RandomResizedCrop(16)(image), decode_image(path, "GRAY")


def with_mask(path):
    mask = Image.open(path.replace("class", "masks").replace("jpg", "png"))
    steps = v2.Compose([v2.RandomResizedCrop(16), v2.ToImage()])
    pair = steps(Image.open(path).convert("RGB"), tv_tensors.Mask(mask))
    small = np.array(mask.resize((9, 9), Image.Resampling.NEAREST)).astype(np.int32)
    return *(part.as_subclass(torch.Tensor) for part in pair), small, np.array(mask.convert("RGB"))


def segmentation(folder):
    (folder / "masks").mkdir()
    for index in range(COUNT):
        image = picture(100 + index)
        mask = image.quantize(7) if index % 2 else image.convert("L")
        mask.save(folder / "masks" / f"{index}.png")
    return Files(folder, with_mask)


def hugging_face(folder, embedded):
    import datasets

    images = files_in(folder)
    if embedded:
        images = [{"bytes": (folder / path).read_bytes(), "path": None} for path in images]
    dataset = datasets.Dataset.from_dict({"image": images}).cast_column("image", datasets.Image())
    dataset.set_transform(lambda rows: {"x": [training()(i.convert("RGB")) for i in rows["image"]]})
    return dataset


def shards(folder, decoder):
    import webdataset

    with tarfile.open(folder / "shard.tar", "w") as tar:
        for index, path in enumerate(files_in(folder)):
            tar.add(path, f"{index}.jpg")
    dataset = webdataset.WebDataset(str(folder / "shard.tar"), shardshuffle=False)
    dataset = dataset.decode(decoder).to_tuple("jpg")
    return dataset.map_tuple(training()) if decoder == "pil" else dataset


def from_memory(path):
    with open(path, "rb") as file:
        return validation()(Image.open(io.BytesIO(file.read())))


# By name: the files' suffix, the decodings for each sample, and the dataset for a folder.
PIPELINES = {
    "training": ("jpg", 1, lambda folder: ImageFolder(folder, training())),
    "validation": ("jpg", 1, lambda folder: ImageFolder(folder, validation())),
    "png": ("png", 1, lambda folder: ImageFolder(folder, training())),
    "webp": ("webp", 1, lambda folder: ImageFolder(folder, validation())),
    "own files": ("jpg", 1, partial(Files, load=with_pillow)),
    "bytes": ("jpg", 1, partial(Files, load=from_memory)),
    "painted on": ("jpg", 1, partial(Files, load=painted_on)),
    "imread": ("jpg", 2, partial(Files, load=with_opencv)),
    "imdecode": ("png", 1, partial(Files, load=with_imdecode)),
    "torchvision.io": ("jpg", 2, partial(Files, load=with_torchvision)),
    "masks": ("jpg", 2, segmentation),
    "datasets": ("jpg", 1, partial(hugging_face, embedded=False)),
    "datasets in Arrow": ("jpg", 1, partial(hugging_face, embedded=True)),
    "webdataset": ("jpg", 1, partial(shards, decoder="pil")),
    "webdataset arrays": ("jpg", 1, partial(shards, decoder="rgb8")),
}


def epoch(loader, seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    return list(loader)


def read_for_a_patch(folder, **options):
    """The bytes read by an epoch of small crops from a warm cache, and the cache's figures."""
    source = DataLoader(Files(folder, lambda p: np.array(Image.open(p).crop((9, 900, 40, 931)))))
    with prefetch.optimize(source, "cpu", **options) as loader:
        expected = list(source)
        assert_same([*loader, *loader], expected * 2)
        before = psutil.Process().io_counters().read_chars
        assert_same(list(loader), expected)
        return psutil.Process().io_counters().read_chars - before, loader.stats.cache


class Pair:
    """A cached loader, and the plain one. For "draft", an uncached `optimize` stands for that."""

    def __init__(self, dataset, cache=True, cache_size=None, fidelity="exact", **options):
        def build(**caching):
            source = DataLoader(dataset, 2, **options)
            if not caching and fidelity != "draft":
                return prefetch.PrefetchLoader(source, "cpu")
            return prefetch.optimize(source, "cpu", fidelity=fidelity, **caching)

        self.cached = build(cache=cache, cache_size=cache_size)
        options.pop("multiprocessing_context", None)  # slow to start, and the batches are the same
        self.uncached, self.epochs = build(), 0

    def misses(self):
        """Run an epoch of each, check that they are equal, and return the cache's misses."""
        self.epochs += 1
        before = self.cached.stats.cache.misses
        self.batches = epoch(self.cached, self.epochs)
        assert_same(self.batches, epoch(self.uncached, self.epochs))
        return self.cached.stats.cache.misses - before

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cached.close()
        self.uncached.close()


def load(cache, origin, recipe):
    """The array that was saved for the origin as it is now, or None."""
    found = cache.find(origin, recipe)
    return None if found is None else cache.read(found)
