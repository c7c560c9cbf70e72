"""Fine-tune a pretrained ResNet-18, and watch the cache shorten every epoch after the first.

    python finetune.py                      # generated photos
    python finetune.py --folder flowers     # holds CLASS/*.jpg
    python finetune.py --no-cache           # to compare

It needs timm, which downloads the weights from Hugging Face on first use.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import prefetch

MODEL = "resnet18.a1_in1k"


def parse_args(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="holds CLASS/* (default: generated photos)")
    parser.add_argument("--size", type=int, help="of the crops (default: 224; 64 on the CPU)")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--all-layers", action="store_true", help="train more than the classifier")
    parser.add_argument("--cache", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--output", type=Path, help="where to save the weights")
    return parser.parse_args(argv)


def generate_photos(folder, count=96, size=(1600, 1200)):
    """Grainy blotches, in three classes that differ in their tint."""
    random = np.random.default_rng(0)
    grain = random.integers(24, size=(size[1], size[0], 1), dtype=np.uint8)
    for index in range(count):
        blotches = random.integers(128, size=(12, 16, 3), dtype=np.uint8)
        blotches[..., index % 3] += 96
        pixels = np.asarray(Image.fromarray(blotches).resize(size, Image.BILINEAR)) + grain
        file = Path(folder, ["red", "green", "blue"][index % 3], f"{index}.jpg")
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(file, quality=95)
    return folder


def load_model(classes):
    try:
        return timm.create_model(MODEL, pretrained=True, num_classes=classes)
    except Exception as error:  # the hub's client has many errors for a missing network
        print(f"Cannot download {MODEL} ({type(error).__name__}). Training from RANDOM weights.")
        return timm.create_model(MODEL, pretrained=False, num_classes=classes)


def train(args, folder):
    torch.manual_seed(0)
    device = prefetch.get_device()
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(args.size or (64 if device.type == "cpu" else 224)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    dataset = datasets.ImageFolder(folder, transform)
    loader = DataLoader(
        dataset,
        args.batch_size,
        shuffle=True,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
    )
    loader = prefetch.optimize(loader, device, cache=args.cache)  # the one line

    model = load_model(len(dataset.classes)).to(device)
    model.train(args.all_layers).requires_grad_(args.all_layers)
    model.get_classifier().requires_grad_(True)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    if device.type == "cpu":  # leave cores to the workers
        torch.set_num_threads(max(torch.get_num_threads() - args.workers, 1))

    with loader:
        for epoch in range(args.epochs):
            start, losses = time.perf_counter(), torch.zeros((), device=device)
            for images, labels in loader:
                loss = cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses += loss.detach()
            mean_loss = losses.item() / len(loader)  # waits for the device
            seconds, waited = time.perf_counter() - start, loader.stats.wait_fraction
            print(f"Epoch {epoch}: {seconds:.2f} s, {waited:.0%} waiting, loss {mean_loss:.3f}")
    print(loader.stats)
    if args.output:
        torch.save(model.state_dict(), args.output)


def main(argv=None):
    args = parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        train(args, args.folder or generate_photos(scratch))


if __name__ == "__main__":
    main()
