"""Classify every image in a folder, and write a CSV.

python predict.py                                    # generated images, an untrained model
python predict.py photos --weights ResNet50_Weights.IMAGENET1K_V2
python predict.py photos --weights model.pt          # from train_classifier.py
"""

import argparse
import csv
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
from PIL import Image, ImageOps
from rich.progress import track
from torch.utils.data import DataLoader, Dataset
from torchvision import models
from torchvision.transforms import v2

from prefetch import PrefetchLoader, to_cpu_async

SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}


def image_files(folder, above=frozenset()):
    """Follows linked subfolders, as ImageFolder does, but not back into a folder above."""
    above |= {folder.resolve()}
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        print(f"Cannot read the folder {str(folder)!r}: {error.strerror}", file=sys.stderr)
        return
    for path in paths:
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if path.resolve() not in above:
                yield from image_files(path, above)
        elif path.suffix.lower() in SUFFIXES:
            yield path


class Images(Dataset):
    def __init__(self, folder, resize, crop, interpolation=v2.InterpolationMode.BILINEAR):
        self.folder = folder
        self.names = sorted(path.relative_to(folder) for path in image_files(folder))
        self.blank = torch.zeros(3, crop, crop, dtype=torch.uint8)
        steps = [v2.Resize(resize, interpolation), v2.CenterCrop(crop), v2.PILToTensor()]
        self.transform = v2.Compose(steps)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        name = self.names[index]
        try:
            with Image.open(self.folder / name) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I;16"):  # converting would clip it to white
                image = image.convert("I").point(lambda value: value / 257)
            image, error = self.transform(image.convert("RGB")), ""
        except Exception as failure:  # decoders raise errors of many kinds
            image, error = self.blank, f"{type(failure).__name__}: {failure}"
        # After "./", a spreadsheet takes no name for a number, a date or a formula.
        return {"image": image, "file": f"./{name.as_posix()}", "error": error}


def load_model(name):
    """The model, its class names, and how its inputs are made."""
    if name is None:
        inputs = {"resize": 32, "crop": 32, "mean": 0.5, "std": 0.25}
        return models.resnet18(num_classes=3), ["red", "green", "blue"], inputs
    if Path(name).is_file():
        try:
            saved = torch.load(name, map_location="cpu", weights_only=True)
            about = saved["about"]
            model = models.get_model(about["arch"], num_classes=len(about["classes"]))
            model.load_state_dict(saved["model"])
            return model, about["classes"], about["inputs"]
        except Exception as error:
            sys.exit(f"{name} is not a checkpoint of train_classifier.py: {error!r}")
    arch, _, version = name.partition("_Weights.")
    is_classifier = arch.lower() in models.list_models(models)
    weights = is_classifier and models.get_model_weights(arch).__members__.get(version)
    if not weights:
        sys.exit(f"{name} is no file, and no classifier's weights like ResNet50_Weights.DEFAULT.")
    preset = weights.transforms()
    inputs = {key: getattr(preset, key) for key in ("mean", "std", "interpolation")}
    inputs |= {"resize": preset.resize_size[0], "crop": preset.crop_size[0]}
    return models.get_model(arch, weights=weights), weights.meta["categories"], inputs


@torch.inference_mode()
def predict(model, batches):
    """Yield each batch's results while the device works on the next."""
    pending = None
    for batch in batches:
        probability, index = model(batch["image"]).softmax(1).max(1)
        results = batch["file"], batch["error"], index, probability
        previous, pending = pending, to_cpu_async(results)
        if previous:
            yield from zip(*previous.result(), strict=True)
    if pending:
        yield from zip(*pending.result(), strict=True)


def write_csv(args):
    model, classes, inputs = load_model(args.weights)
    mean, std = inputs.pop("mean"), inputs.pop("std")
    images = Images(args.folder, **inputs)
    if len(images) == 0:
        sys.exit(f"There are no images in {args.folder}.")
    loader = DataLoader(images, args.batch_size, num_workers=args.workers)
    loader = PrefetchLoader(loader, mean=mean, std=std, channels_last=True)
    model.eval().to(loader.device, memory_format=torch.channels_last)
    steps = min(len(loader), args.steps or len(loader))
    # An apostrophe keeps a class such as 007 or =x as text. The byte order mark is for Excel.
    labels = [name if name[0].isalpha() else f"'{name}" for name in classes]
    with open(args.output, "w", encoding="utf-8-sig", errors="backslashreplace", newline="") as out:
        writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["file", "class", "label", "probability", "error"])
        done = 0
        batches = track(islice(loader, steps), "Predicting", steps, auto_refresh=False)
        for file, error, index, probability in predict(model, batches):
            if error:
                print(f"Cannot read {file!r}: {error}", file=sys.stderr)
                writer.writerow([file, "", "", "", error])
            else:
                writer.writerow([file, int(index), labels[index], round(float(probability), 4), ""])
                done += 1
    if not done:
        sys.exit(f"No image in {args.folder} could be read.")
    print(f"Classified {done} of {len(images)} images into {args.output}\n{loader.stats}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--weights", help="a torchvision weights name, or a checkpoint")
    parser.add_argument("--output", type=Path, default="predictions.csv")
    parser.add_argument("--steps", type=int, help="stop after this many batches")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args(argv)
    if args.batch_size < 1 or args.workers < 0 or (args.steps is not None and args.steps < 1):
        sys.exit("--steps and --batch-size must be at least 1, and --workers at least 0.")
    if args.folder and not args.folder.is_dir():
        sys.exit(f"{args.folder} is not a folder.")
    if args.folder and not args.weights:
        sys.exit("Name the model with --weights, such as ResNet50_Weights.DEFAULT or model.pt.")
    with tempfile.TemporaryDirectory() as generated:
        if args.folder is None:
            args.folder = Path(generated)
            for index in range(100):
                color = tuple(torch.randint(256, (3,)).tolist())
                Image.new("RGB", (48, 40), color).save(args.folder / f"{index:03}.png")
        try:
            write_csv(args)
        except OSError as error:  # in downloading the weights, or in writing
            sys.exit(f"Cannot make {args.output} with weights {args.weights}: {error}")


if __name__ == "__main__":
    main()
