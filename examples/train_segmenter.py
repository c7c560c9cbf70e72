"""Train an LR-ASPP to segment PNG images, whose masks are PNG files too.

    python train_segmenter.py --data FOLDER --classes 19 --size 768

FOLDER has `images` and `masks`, with files of the same names. A mask holds a class for each pixel,
as gray levels or palette indices, and 255 where it is to be ignored. Without it, data is generated.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from rich.progress import track
from torch.utils.data import DataLoader, Dataset
from torchvision.models.segmentation import lraspp_mobilenet_v3_large
from torchvision.transforms import InterpolationMode, RandomCrop
from torchvision.transforms import functional as F

import prefetch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IGNORED = 255


class Scenes(Dataset):
    """An ordinary dataset. Under `optimize`, only the rows down to its crop are decoded."""

    def __init__(self, folder: Path, size: int) -> None:
        self.images, self.size = sorted(folder.glob("images/*.png")), size
        self.masks = [folder / "masks" / path.name for path in self.images]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = Image.open(self.images[index]).convert("RGB"), Image.open(self.masks[index])
        side = round(min(image.size) * torch.empty(()).uniform_(0.5, 2).item())
        image, mask = F.resize(image, side), F.resize(mask, side, InterpolationMode.NEAREST)
        if torch.rand(()) < 0.5:
            image, mask = F.hflip(image), F.hflip(mask)
        margins = [0, 0, *(max(self.size - length, 0) for length in image.size)]
        image, mask = F.pad(image, margins), F.pad(mask, margins, IGNORED)
        box = RandomCrop.get_params(image, (self.size, self.size))
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        # The mask crosses to the device as bytes, an eighth of what int64 would take.
        return F.normalize(F.to_tensor(image), MEAN, STD), torch.from_numpy(np.array(mask))


def generate(folder: Path, classes: int, count: int = 32) -> Path:
    """Blocks of noisy colours, one for each class."""
    random = np.random.default_rng(0)
    colours = random.integers(224, size=(classes, 3), dtype=np.uint8)
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number in range(count):
        mask = random.integers(classes, size=(3, 4), dtype=np.uint8).repeat(48, 0).repeat(48, 1)
        image = colours[mask] + random.integers(32, size=(*mask.shape, 3), dtype=np.uint8)
        Image.fromarray(image).save(folder / "images" / f"{number}.png")
        Image.fromarray(mask).save(folder / "masks" / f"{number}.png")
    return folder


def train(dataset: Scenes, args: argparse.Namespace) -> None:
    source = DataLoader(
        dataset,
        args.batch_size,
        shuffle=True,
        drop_last=True,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
    )
    with prefetch.optimize(source, cache=args.cache) as loader:
        # "DEFAULT" downloads ImageNet weights for the backbone, which real data needs.
        model = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=args.classes)
        optimizer = torch.optim.AdamW(model.to(loader.device).parameters(), lr=0.003)
        for epoch in range(args.epochs):
            losses = []
            for images, masks in track(loader, f"Epoch {epoch}", auto_refresh=False):
                scores = model(images)["out"]
                loss = torch.nn.functional.cross_entropy(scores, masks.long(), ignore_index=IGNORED)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            print(f"Epoch {epoch}: loss {torch.stack(losses).mean():.3f}")
        print(loader.stats)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    parser.add_argument("--classes", type=int, default=4)
    parser.add_argument("--size", type=int, default=96, help="the side of a crop")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--cache", action="store_true", help="decode each file only once")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        dataset = Scenes(args.data or generate(Path(scratch), args.classes), args.size)
        if len(dataset) < args.batch_size:
            parser.error(f"images/*.png has {len(dataset)} files, too few for a batch")
        if missing := [path for path in dataset.masks if not path.is_file()]:
            parser.error(f"{missing[0]} is missing. Each image needs a mask of the same name")
        train(dataset, args)


if __name__ == "__main__":
    main()
