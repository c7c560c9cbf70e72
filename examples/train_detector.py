"""Train a Faster R-CNN on images of varying size, with nested targets.

    python train_detector.py --steps 100

The data is generated. For your own, replace `Rectangles` with a dataset of the same samples.
"""

import argparse

import torch
from rich.progress import track
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn

from prefetch import PrefetchLoader, get_device

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLASSES = ["background", "red", "green", "blue"]


class Rectangles(Dataset):
    """Up to three coloured rectangles on noise. A sample is a uint8 image and its target."""

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)

        def draw(low, high, *shape):
            return torch.randint(low, high, shape, generator=generator)

        height, width = draw(96, 160, 2).tolist()
        image = draw(0, 96, 3, height, width).byte()
        count = index % 4
        corners, labels = draw(0, 48, count, 2), draw(1, len(CLASSES), count)
        boxes = torch.cat([corners, corners + draw(24, 48, count, 2)], dim=1)
        for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
            image[label - 1, top:bottom, left:right] = 255
        return image, {"boxes": boxes.float(), "labels": labels, "image_id": torch.tensor(index)}


def collate(samples):
    """Images of different sizes cannot be stacked. The model resizes and pads them."""
    images, targets = zip(*samples, strict=True)
    return {"images": list(images), "targets": list(targets)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args(argv)
    if min(args.steps, args.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")

    torch.manual_seed(0)
    device = get_device()
    dataset = Rectangles()
    loader = PrefetchLoader(
        DataLoader(
            dataset,
            args.batch_size,
            sampler=RandomSampler(dataset, num_samples=args.steps * args.batch_size),
            num_workers=args.workers,
            collate_fn=collate,
        ),
        device,
        mean=MEAN,  # for each image in the list; boxes and labels are only moved
        std=STD,
        keep_on_cpu="targets.*.image_id",  # an evaluator reads it without waiting for the device
    )
    model = fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None,  # "DEFAULT" downloads ImageNet weights, which real data needs
        num_classes=len(CLASSES),
        image_mean=[0, 0, 0],  # the loader has normalized
        image_std=[1, 1, 1],
        min_size=128,
        max_size=224,
        box_batch_size_per_image=32,
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)

    losses = []
    for batch in track(loader, "Training", auto_refresh=False):
        loss = sum(model(batch["images"], batch["targets"]).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    print(f"Loss {losses[0]:.3f} at the first step and {losses[-1]:.3f} at the last")
    print(loader.stats)


if __name__ == "__main__":
    main()
