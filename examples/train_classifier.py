"""Train a ResNet, on one device or under torchrun.

    python train_classifier.py                                          # generated data
    python train_classifier.py --cifar10 data --checkpoint model.pt
    torchrun --nproc-per-node 4 train_classifier.py --folder imagenet --cache --checkpoint model.pt

If the checkpoint exists, training goes on from it, also in the middle of an epoch.
"""

import argparse
import math
import os
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import track
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision import datasets, models
from torchvision.transforms import v2

from prefetch import PrefetchLoader, get_device, optimize
from prefetch.augment import RandomCrop, RandomErasing, RandomHorizontalFlip
from prefetch.distributed import all_gather_object, parallelize

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def parse_args(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--folder", type=Path, help="holds train/CLASS/* and val/CLASS/*")
    data.add_argument("--cifar10", type=Path, help="where CIFAR-10 is, or is downloaded to")
    parser.add_argument("--size", type=positive, default=224, help="of a --folder's crops")
    parser.add_argument(
        "--cache",
        nargs="?",
        const=True,
        default=False,
        metavar="DIR",
        help="decode a --folder's images once: for this run, or for all that name DIR",
    )
    parser.add_argument("--cache-size", help="such as 40GB (default: what fits in memory)")
    parser.add_argument("--arch", default="resnet18", choices=models.list_models(models, "resnet*"))
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--steps", type=positive, help="stop after this many more steps")
    parser.add_argument("--batch-size", type=positive, default=64, help="for each process")
    parser.add_argument("--lr", type=float, default=0.02)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from")
    parser.add_argument("--save-every", type=positive, default=1000, help="steps")
    args = parser.parse_args(argv)
    if args.cache and not args.folder:
        parser.error("--cache needs --folder, as the other data is decoded already")
    return args


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def load_data(args):
    """Two datasets, the class names, and the validation images' resize and crop."""
    if args.folder:  # an ordinary pipeline, which `optimize` takes as it is
        resize = args.size * 8 // 7
        random_crop = [v2.RandomResizedCrop(args.size), v2.RandomHorizontalFlip()]
        center_crop = [v2.Resize(resize), v2.CenterCrop(args.size)]
        normalize = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
        train = datasets.ImageFolder(args.folder / "train", v2.Compose(random_crop + normalize))
        val = datasets.ImageFolder(args.folder / "val", v2.Compose(center_crop + normalize))
        if train.classes != val.classes:
            raise SystemExit(f"train/ and val/ in {args.folder} must have the same class folders.")
        return train, val, train.classes, resize, args.size
    if args.cifar10:  # uint8 images, which `PrefetchLoader` normalizes
        to_uint8 = v2.PILToTensor()
        download = "RANK" not in os.environ  # several processes would write the same files
        train = datasets.CIFAR10(args.cifar10, True, to_uint8, download=download)
        val = datasets.CIFAR10(args.cifar10, False, to_uint8)
        return train, val, train.classes, 32, 32
    return tinted_noise(384), tinted_noise(96), ["red", "green", "blue"], 32, 32


def tinted_noise(count):
    images, labels = torch.randint(192, (count, 3, 32, 32)), torch.randint(3, (count,))
    images[range(count), labels] += 64
    return TensorDataset(images.byte(), labels)


@torch.no_grad()
def accuracy(model, loader, autocast):
    model.eval()
    correct = torch.zeros((), dtype=torch.int64, device=loader.device)
    for images, labels in loader:
        with autocast:
            correct += (model(images).argmax(1) == labels).sum()
    return sum(all_gather_object(correct.item())) / len(loader.dataset)


def main(argv=None):
    args = parse_args(argv)
    torch.manual_seed(0)
    device = get_device()
    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "float16"))
    train_set, val_set, classes, resize, crop = load_data(args)

    net = models.get_model(args.arch, num_classes=len(classes))
    model = parallelize(net.to(memory_format=torch.channels_last), device)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(rank)  # or every rank's workers would draw the same crops
    log = print if rank == 0 else lambda *_: None
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4)
    autocast = torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def make_loader(dataset, sampler, drop_last=False, transform=None):
        loader = DataLoader(
            dataset,
            args.batch_size,
            sampler=sampler,
            drop_last=drop_last,
            num_workers=args.workers,
            persistent_workers=args.workers > 0,
        )
        options = {"dtype": dtype, "channels_last": True, "transform": transform}
        if args.folder:
            return optimize(loader, device, cache=args.cache, cache_size=args.cache_size, **options)
        return PrefetchLoader(loader, device, mean=MEAN, std=STD, **options)

    shift, flip, erase = RandomCrop(crop, padding=4), RandomHorizontalFlip(), RandomErasing(0.25)

    def augment(batch):
        """On the device. A folder's images were cropped and flipped in the workers."""
        images, labels = batch
        return erase(images if args.folder else flip(shift(images))), labels

    train = make_loader(
        train_set, DistributedSampler(train_set, ranks, rank), drop_last=True, transform=augment
    )
    # DistributedSampler would count some images twice, to give every rank as many.
    val = make_loader(val_set, range(rank, len(val_set), ranks))
    if len(train) == 0:
        raise SystemExit(f"{len(train_set)} images do not fill a batch. Lower --batch-size.")

    step, parts = 0, {"model": net, "optimizer": optimizer, "scaler": scaler, "loader": train}
    inputs = {"resize": resize, "crop": crop, "mean": MEAN, "std": STD}
    about = {"arch": args.arch, "classes": classes, "inputs": inputs}  # for predict.py
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        if saved.get("about") != about:
            raise SystemExit(f"{args.checkpoint} is of another model or dataset. Name a new file.")
        for name, part in parts.items():
            if saved[name]:  # a disabled scaler saves nothing
                part.load_state_dict(saved[name])
        step = saved["step"]
        log(f"Resuming after step {step}.")

    def save():
        if not args.checkpoint:
            return
        state = {name: part.state_dict() for name, part in parts.items()}
        for of_one_rank in all_gather_object(state["loader"]):
            state["loader"] = state["loader"] | of_one_rank
        if rank == 0:  # renamed when complete, so that a crash leaves the last checkpoint whole
            args.checkpoint.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state | {"about": about, "step": step}, f"{args.checkpoint}.partial")
            os.replace(f"{args.checkpoint}.partial", args.checkpoint)

    total = args.epochs * len(train)
    stop = min(total, step + (args.steps or total))
    with train, val:
        while step < stop:
            epoch = step // len(train)
            count = min(stop, (epoch + 1) * len(train)) - step
            train.set_epoch(epoch)
            model.train()
            losses = torch.zeros((), device=device)  # reading a loss would wait for the device
            bar = {"total": count, "auto_refresh": False, "disable": rank > 0}
            for images, labels in track(islice(train, count), f"Epoch {epoch}", **bar):
                warm_up = min(1, (step + 1) / (0.05 * total))
                optimizer.param_groups[0]["lr"] = (
                    args.lr * warm_up * (1 + math.cos(math.pi * step / total)) / 2
                )
                with autocast:
                    loss = cross_entropy(model(images), labels, label_smoothing=0.1)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                losses += loss.detach()
                step += 1
                if step % args.save_every == 0:
                    save()
            save()
            top1 = accuracy(net, val, autocast)
            log(f"Step {step}: loss {losses.item() / count:.3f}, validation accuracy {top1:.1%}")
    log(train.stats)


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
