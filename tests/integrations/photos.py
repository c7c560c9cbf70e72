"""An ordinary image dataset, for the cases about `optimize=True`."""

import numpy as np
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms

from tests.training import RANK, STATISTICS


def optimizing(folder):
    return {"optimize": True, "fidelity": "exact", "cache": folder / "cache", "cache_size": "16MB"}


class Photos(Dataset):
    def __init__(self, length, folder):
        self.paths = [folder / f"{RANK}-{index}.jpg" for index in range(length)]
        for index, path in enumerate(self.paths):
            if not path.exists():
                pixels = np.random.default_rng(index).integers(256, size=(8, 8, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(path)
        self.transform = transforms.Compose(
            [transforms.RandomCrop(4), transforms.ToTensor(), transforms.Normalize(**STATISTICS)]
        )

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.transform(Image.open(self.paths[index]).convert("RGB"))
        return {"pixel_values": image, "labels": index % 3, "ids": index}


def assert_optimized(stats):
    assert all(stats.paths[name].startswith("on") for name in ("normalization", "cache")), stats
