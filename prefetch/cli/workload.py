"""The work that `bench` and `tune` measure: the batches, their normalization, and the step."""

import copy
import difflib
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterator, Sized
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchvision import models
from torchvision.transforms.functional import normalize

from prefetch import PrefetchLoader, optimize
from prefetch.batch.fields import Fields, is_empty
from prefetch.batch.tree import Tree
from prefetch.cli import sources
from prefetch.cli.datasets import MEAN, STD
from prefetch.cli.display import Announce, Document
from prefetch.cli.errors import BadInput, WrongResult, describe
from prefetch.device import has_streams
from prefetch.vision import kernels


class Workload:
    """Move each batch to the device, normalize RGB images in uint8, and train a model if any."""

    def __init__(self, options: Namespace, announce: Announce) -> None:
        announce("preparing the data and the model", 0)
        self.device = device = sources.choose_device(options.device)
        name = options.model or (
            "resnet18" if has_streams(device) and not options.loader else "none"
        )
        self.model = None if name == "none" else name
        if self.model:
            _check_model(self.model)
        self._size = options.size or 224
        self.source = sources.choose_source(options, device, self._size)
        filled = (batch for batch in self.source.first_batches if not is_empty(Tree(batch)))
        self.sample = next(filled, None)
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
        announce("compiling the kernels, which is done once", 0)
        kernels.wait()

    @property
    def batch_size(self) -> int | None:
        """The images in a batch, or else its samples. None if neither can be told."""
        if self.images:
            return len(self.images[0]) if self.images[0].dim() == 4 else len(self.images)
        return self._samples_per_batch()

    @property
    def _conversion(self) -> dict[str, Any]:
        """The options with which a PrefetchLoader normalizes the source's images."""
        if not self.normalizes:
            return {}
        return {"mean": MEAN, "std": STD, "dtype": self.dtype, "channels_last": self.channels_last}

    def prefetched(self, loader: Any, **options: Any) -> PrefetchLoader:
        """Wrap a loader from `source.open`."""
        return PrefetchLoader(loader, self.device, **self._conversion, **options)

    def optimized(self, loader: Any, **options: Any) -> PrefetchLoader:
        """Wrap a loader from `source.open_plain`, in which our own datasets normalize already."""
        form = {"dtype": self.dtype, "channels_last": self.channels_last}
        options |= self._conversion if self.source.is_users else form
        return optimize(loader, self.device, **options)

    def without_model(self) -> "Workload":
        other = copy.copy(self)
        other.model = other._train = None
        return other

    def step(self, batch: Any) -> None:
        if self._train is not None and (images := self._images_of(batch)):
            self._train(images)

    def check(self, batches: Iterator[Any]) -> None:
        """Read the first batches, and raise WrongResult unless they are the source's."""
        wanted, copies = self.source.first_batches, []
        for batch in itertools.islice(batches, len(wanted)):
            # The CPU has no stream to race with, and a step's dropout would shift the crops' RNG.
            if self.device.type != "cpu":
                self.step(batch)
            tree = Tree(batch)  # Comparing it now would wait, and so hide a race.
            copies.append(Tree(tree.build([leaf.clone() for leaf in tree.leaves])))
        for number, (tree, raw) in enumerate(zip(copies, wanted, strict=True)):
            if problem := self._problem(tree, Tree(raw).leaves):
                raise WrongResult(f"batch {number} {problem}")

    def locate_images(self, tree: Tree) -> list[int]:
        return self._fields.locate(tree)[0]

    def ready_batch(self) -> Any:
        """A batch that is on the device and normalized."""
        return next(iter(self.prefetched([self.sample], depth=0)))

    def as_dict(self) -> Document:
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

    def _images_of(self, batch: Any) -> list[Tensor]:
        tree = Tree(batch)
        return [tree.leaves[position] for position in self.locate_images(tree)]

    def _problem(self, tree: Tree, raw: list[Tensor]) -> str | None:
        """How a batch that is ready for the step differs from the source's tensors, if it does."""
        images = self.locate_images(tree) if self.normalizes else []
        if any(leaf.device != self.device for leaf in tree.leaves):
            return f"is not all on {self.device}"
        for image in (tree.leaves[position] for position in images):
            if image.dtype != self.dtype or not image.is_contiguous(memory_format=self.layout):
                return f"has images that are not {self.dtype} in {self.layout}"
        if not self.source.is_repeatable:
            return None
        if len(tree.leaves) != len(raw):
            return f"has {len(tree.leaves)} tensors, not {len(raw)}"
        for position, pair in enumerate(zip(tree.leaves, raw, strict=True)):
            is_same = _is_normalized(*pair) if position in images else sources.is_equal(*pair)
            if not is_same:
                return f"differs from the source's in tensor {position}"
        return None

    def _samples_per_batch(self) -> int | None:
        loader = self.source.loader
        size: int | None = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
        # A small dataset does not fill its batch.
        return (
            min(size, len(loader.sampler)) if size and isinstance(loader.sampler, Sized) else size
        )

    def _find_images(self) -> list[Tensor]:
        """The sample's 4-D batches of images, or its 3-D single images. Empty if it has neither."""
        try:
            found = self._images_of(self.sample)
        except (TypeError, ValueError):
            return []
        if all(tensor.dim() == 4 for tensor in found):
            return found
        # A 3-D tensor may also be a whole batch, such as of spectrograms.
        is_one_per_sample = self._samples_per_batch() in (None, len(found))
        have_channels = all(tensor.dim() == 3 and len(tensor) in (1, 3) for tensor in found)
        return found if is_one_per_sample and have_channels else []

    def _start_training(self, name: str) -> Callable[[list[Tensor]], None]:
        if not self.images:
            raise BadInput(f"--model {name} needs images, and {self.source.name} yields none.")
        if self.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        images = self._images_of(self.ready_batch())
        try:
            train = _training_step(name, self.device, self.dtype, self.layout, self._size)
            train(images)
        except (RuntimeError, AssertionError, ValueError) as error:
            shape = tuple(self.images[0].shape)
            raise BadInput(f"--model {name} fails on {shape} images: {describe(error)}") from error
        return train


def workload_label(workload: Document) -> str:
    """Describe a document's workload in one line."""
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


def _is_normalized(images: Tensor, pixels: Tensor) -> bool:
    # Room for a rival that rounds its constants and each of its passes.
    tolerance = 8 * torch.finfo(images.dtype).eps + 2e-6
    wanted = normalize(pixels.to(images.device) / 255, MEAN, STD, inplace=True)
    return images.shape == wanted.shape and bool(wanted.sub_(images).abs_().max() <= tolerance)


def _check_model(name: str) -> None:
    known = models.list_models(module=models)
    if name not in known:
        close = difflib.get_close_matches(name, known) or ["resnet50"]
        raise BadInput(f"--model {name} is not a torchvision classifier. Try {', '.join(close)}.")


def _training_step(
    name: str, device: torch.device, dtype: torch.dtype, layout: torch.memory_format, size: int
) -> Callable[[list[Tensor]], None]:
    """Forward, backward and SGD. Single images, as a detector gets them, are scaled to `size`."""
    one_output = {"aux_logits": False, "init_weights": False}
    model = models.get_model(name, **(one_output if name in ("googlenet", "inception_v3") else {}))
    model.to(memory_format=layout).to(device)
    # The weights stay as they are, so that the last row's arithmetic costs what the first's did.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step(images: list[Tensor]) -> None:
        if images[0].dim() == 3:
            images = [functional.interpolate(image[None], (size, size)) for image in images]
        with nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype):
            # Views of one size share a forward pass, as in multi-crop training.
            sizes = itertools.groupby(images, key=lambda image: image.shape[1:])
            scores = _joined([model(_joined(list(views))) for _, views in sizes])
        # Cross-entropy for class 0, which suits any loader whatever its labels are.
        scores.float().log_softmax(1)[:, 0].mean().neg().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
