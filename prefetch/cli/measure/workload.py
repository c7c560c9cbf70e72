"""The work that is measured: which batches, what must become of them, and the step."""

import copy
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prefetch import PrefetchLoader, optimize
from prefetch.batch.fields import Fields, is_empty
from prefetch.batch.tree import Tree
from prefetch.cli import machine
from prefetch.cli.data import sources
from prefetch.cli.data.datasets import MEAN, STD
from prefetch.cli.errors import BadInput, describe
from prefetch.cli.measure import model, timing
from prefetch.device import has_streams

KEPT_BATCHES = 4


def normalized_in_float64(images: Tensor) -> Tensor:
    mean, std = (torch.tensor(s, dtype=torch.float64).view(3, 1, 1) for s in (MEAN, STD))
    return images.cpu().double().div_(255).sub_(mean).div_(std)


class Workload:
    """Batches are to be on the device. RGB images in uint8 are also to be normalized."""

    def __init__(self, options: Namespace) -> None:
        self.device = device = machine.choose_device(options.device)
        name = options.model or (
            "resnet18" if has_streams(device) and not options.loader else "none"
        )
        self.model = None if name == "none" else name
        if self.model:
            model.check_model(self.model)
        self._size = options.size or 224
        self.source = sources.choose_source(options, device, self._size)
        self.first_batches = self.source.first(KEPT_BATCHES)
        self.sample = next(
            (batch for batch in self.first_batches if not is_empty(Tree(batch))), None
        )
        self._fields = Fields(normalizing=True, reported=set())
        self.images = self._find_images()
        self.normalizes = bool(self.images) and all(
            image.dtype == torch.uint8 and image.shape[-3] == 3 for image in self.images
        )
        self.is_stacked = len(self.images) == 1 and self.images[0].dim() == 4
        is_cuda = device.type == "cuda"
        is_fast = is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = getattr(torch, options.dtype or ("bfloat16" if is_fast else "float32"))
        wanted = is_cuda if options.channels_last is None else options.channels_last
        self.channels_last = wanted and self.normalizes and self.is_stacked
        self.layout = torch.channels_last if self.channels_last else torch.contiguous_format
        self._train = self._start_training(self.model) if self.model else None

    @property
    def batch_size(self) -> int | None:
        """None where a batch does not tell."""
        if self.images:
            return len(self.images[0]) if self.images[0].dim() == 4 else len(self.images)
        size: int | None = getattr(self.source.loader, "batch_size", None)
        return size

    @property
    def warm_up_batches(self) -> int:
        factor = getattr(self.source.loader, "prefetch_factor", None) or 2
        return timing.warm_up_batches(self.source.workers, factor)

    @property
    def options(self) -> dict[str, Any]:
        """Those that make a PrefetchLoader do this work."""
        if not self.normalizes:
            return {}
        return {"mean": MEAN, "std": STD, "dtype": self.dtype, "channels_last": self.channels_last}

    def prefetched(self, loader: Any, **options: Any) -> PrefetchLoader:
        return PrefetchLoader(loader, self.device, **self.options, **options)

    @property
    def optimize_options(self) -> dict[str, Any]:
        """Those that make `optimize` do this work on the plain loader."""
        if self.source.is_users:
            return self.options
        return {"dtype": self.dtype, "channels_last": self.channels_last}

    def optimized(self, loader: Any, **options: Any) -> PrefetchLoader:
        return optimize(loader, self.device, **self.optimize_options, **options)

    def without_model(self) -> "Workload":
        other = copy.copy(self)
        other.model = other._train = None
        return other

    def step(self, batch: Any) -> None:
        if self._train is not None:
            tree = Tree(batch)
            if images := [tree.leaves[position] for position in self.locate_images(tree)]:
                self._train(images)

    def locate_images(self, tree: Tree) -> list[int]:
        return self._fields.locate(tree)[0]

    def ready_batch(self) -> Any:
        """A batch with all the work done."""
        return next(iter(PrefetchLoader([self.sample], self.device, depth=0, **self.options)))

    def as_dict(self) -> machine.Document:
        return {
            "source": self.source.name,
            "recipe": self.source.loader.dataset.recipe if self.source.reads_files else None,
            "model": self.model,
            "batch_size": self.batch_size,
            "size": None if self.source.is_users else self._size,
            "workers": self.source.workers,
            "threads": torch.get_num_threads(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "channels_last": self.channels_last,
            "normalizes": self.normalizes,
            "unit": "images" if self.images else "samples" if self.batch_size else "batches",
        }

    def _find_images(self) -> list[Tensor]:
        tree = Tree(self.sample)
        try:
            found = [tree.leaves[position] for position in self.locate_images(tree)]
        except (TypeError, ValueError):
            return []
        return found if all(image.dim() in (3, 4) for image in found) else []

    def _start_training(self, name: str) -> Callable[[list[Tensor]], None]:
        if not self.images:
            raise BadInput(f"--model {name} needs images, and {self.source.name} yields none.")
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        tree = Tree(self.ready_batch())
        try:
            train = model.training_step(name, self.device, self.dtype, self.layout, self._size)
            train([tree.leaves[position] for position in self.locate_images(tree)])
        except (RuntimeError, AssertionError, ValueError) as error:
            shape = tuple(self.images[0].shape)
            raise BadInput(f"--model {name} fails on {shape} images: {describe(error)}") from error
        return train


def label(workload: machine.Document) -> str:
    size = f" of {workload['size']} px" if workload["size"] else ""
    source, recipe = workload["source"], workload.get("recipe")
    parts = (
        "generated photos" if source == "jpeg" else f"{source} data",
        recipe not in (None, "basic") and f"{recipe} recipe",
        workload["batch_size"] and f"batch {workload['batch_size']}{size}",
        f"{workload['workers']} worker{'' if workload['workers'] == 1 else 's'}",
        workload["model"] or "no model",
        (workload["model"] or workload["normalizes"]) and workload["dtype"],
        workload["channels_last"] and "channels-last",
    )
    return ", ".join(part for part in parts if part)
