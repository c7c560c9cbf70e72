"""Albumentations' `Normalize` where `ToTensorV2` follows it. All their draws still happen.

`Normalize` passes the uint8 image on, and `ToTensorV2` makes a lazy tensor of it.
"""

import sys
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefetch.vision.context import active, current
from prefetch.vision.floats.obstacles import Kind
from prefetch.vision.floats.table import (
    INTERLEAVED,
    PLANAR,
    Floats,
    Frame,
    Table,
    derive_table,
    levels,
)
from prefetch.vision.floats.tensor import lazy, note
from prefetch.vision.patches.floats import channels_last
from prefetch.vision.patching import Function
from prefetch.vision.report import NORMALIZED

_STACKS = ("images", "volume", "volumes")  # `ToTensorV2` has other methods for these targets


class _Ending(NamedTuple):
    normalize: Any  # the last but one step of the running `Compose`
    skipped: dict[int, tuple[Any, Table]]  # the images that it has passed on, by id


_ending: ContextVar[_Ending | None] = ContextVar("ending", default=None)


def compose(original: Function, self: Any, /, *args: Any, **data: Any) -> Any:
    if active.report.stopwatch is not None:
        current().timer.add(self.transforms)
    ending = _Ending(_last_normalize(self.transforms, data), {})
    token = _ending.set(ending)
    try:
        result = original(self, *args, **data)
    finally:
        _ending.reset(token)
    if ending.skipped:
        raise RuntimeError(
            "This version of albumentations does not pass Normalize's result straight to "
            "ToTensorV2, as prefetch.optimize expects. Put A.NoOp() between the two."
        )
    return result


def _last_normalize(steps: Any, data: dict[str, Any]) -> Any:
    to_tensor = getattr(sys.modules.get("albumentations.pytorch"), "ToTensorV2", None)
    if [type(step) for step in steps[-2:]] != [sys.modules["albumentations"].Normalize, to_tensor]:
        return None
    normalize, last = steps[-2:]
    targets, lasts = (getattr(step, "_additional_targets", {}) for step in (normalize, last))
    is_sure = last.p >= 1 and not last.replay_mode and normalize not in steps[:-2]
    has_stacks = any(targets.get(name, name) in _STACKS for name in data)
    return normalize if is_sure and targets == lasts and not has_stacks else None


def normalize(original: Function, self: Any, img: Any, *args: Any, **params: Any) -> Any:
    ending = _ending.get()
    active.report.counts[NORMALIZED] += 1
    if ending is None or self is not ending.normalize:
        note(Kind.UNKNOWN, "Normalize and ToTensorV2 are not the last two steps")
        return original(self, img, *args, **params)

    def function(pixels: Tensor) -> Tensor:
        array = channels_last(pixels)
        result = original(self, array if img.ndim == 3 else array[..., 0], *args, **params)
        return torch.from_numpy(np.atleast_3d(result)).permute(2, 0, 1)

    is_image = type(img) is np.ndarray and img.dtype == np.uint8 and img.ndim in (2, 3) and img.size
    if is_image and getattr(self, "normalization", None) == "standard":
        table = levels(np.atleast_3d(img).shape[2])
        settings = [getattr(self, name, None) for name in ("mean_np", "denominator", "clip_range")]
        derived = derive_table(table, (self, img.ndim), settings, function)
        if derived is not None and derived.table.channels == table.channels:
            copy = img.copy()  # The dataset may write to its array later.
            ending.skipped[id(copy)] = copy, derived.table
            return copy
    note(Kind.UNKNOWN, "Normalize is not the standard one on an image of 8 bits")
    return original(self, img, *args, **params)


def to_tensor(original: Function, self: Any, img: Any, *args: Any, **params: Any) -> Any:
    ending, result = _ending.get(), original(self, img, *args, **params)
    if ending is None or id(img) not in ending.skipped:
        return result
    frame = Frame(result.numpy(), ending.skipped.pop(id(img))[1])
    return lazy(Floats([frame], (), PLANAR if result.is_contiguous() else INTERLEAVED))
