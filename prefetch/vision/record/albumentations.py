"""Albumentations' `Normalize` where `ToTensorV2` follows it. All their draws still happen."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from prefetch.vision.obstacles import Kind
from prefetch.vision.record.patching import Route
from prefetch.vision.record.tensor import lazy
from prefetch.vision.session import current, note_obstacle
from prefetch.vision.tensors.normalization import Normalization, with_statistics
from prefetch.vision.tensors.pending import Pending, interleaved

Function = Callable[..., Any]

_UNSCALED = Normalization(torch.float32, 1)


class _Tail:
    """The last two steps of a running `Compose`, and the images that the first one skipped."""

    def __init__(self, normalize: Any, to_tensor: Any) -> None:
        self.normalize, self.to_tensor = normalize, to_tensor
        self.skipped: dict[str, Pending] = {}


_tail: ContextVar[_Tail | None] = ContextVar("tail", default=None)


def _compose(original: Function, self: Any, *args: Any, **data: Any) -> Any:
    token = _tail.set(_find_tail(self.transforms))
    try:
        return original(self, *args, **data)
    finally:
        _tail.reset(token)


def _find_tail(steps: list[Any]) -> _Tail | None:
    library: Any = sys.modules["albumentations"]
    to_tensor = getattr(sys.modules.get("albumentations.pytorch"), "ToTensorV2", None)
    if [type(step) for step in steps[-2:]] != [library.Normalize, to_tensor]:
        return None
    is_sure = steps[-1].p >= 1 and not steps[-1].replay_mode and steps[-2] not in steps[:-2]
    return _Tail(*steps[-2:]) if is_sure else None


def _step(original: Function, self: Any, *args: Any, **data: Any) -> Any:
    session: Any = current()
    with session.time_step(self):
        return original(self, *args, **data)


def _apply(original: Function, self: Any, params: Any, *args: Any, **data: Any) -> Any:
    tail = _tail.get()
    if tail is not None and self is tail.normalize:
        tail.skipped = _skippable(self, tail.to_tensor, data)
        results = {name: data[name] for name in tail.skipped}
    elif tail is not None and self is tail.to_tensor:
        results = {name: lazy(pending) for name, pending in tail.skipped.items()}
    else:
        if type(self).__name__ == "Normalize":
            note_obstacle(Kind.UNKNOWN, "Normalize and ToTensorV2 are not the last two steps")
        return original(self, params, *args, **data)
    others = {name: value for name, value in data.items() if name not in results}
    return data | original(self, params, *args, **others) | results


def _skippable(normalize: Any, to_tensor: Any, data: dict[str, Any]) -> dict[str, Pending]:
    normalization = None
    if getattr(normalize, "normalization", None) == "standard" and hasattr(normalize, "mean_np"):
        std = 1 / normalize.denominator.astype(np.float64)
        normalization = with_statistics(_UNSCALED, normalize.mean_np.tolist(), std.tolist())
    skipped = {}
    for name, image in data.items():
        if not all(_is_image(step, name) for step in (normalize, to_tensor)):
            continue
        if normalization and type(image) is np.ndarray and image.dtype == np.uint8:
            # A copy, as the dataset may write to its array later.
            pixels = np.atleast_3d(image).copy().transpose(2, 0, 1) if image.ndim < 4 else image
            if pixels.ndim == 3 and pixels.size and normalization.channels in (None, len(pixels)):
                skipped[name] = Pending(
                    [pixels], pixels.shape, normalization, interleaved(pixels.shape)
                )
    if not skipped:
        note_obstacle(Kind.UNKNOWN, "Normalize is not the standard one on an image of 8 bits")
    return skipped


def _is_image(step: Any, name: str) -> bool:
    return name == "image" or getattr(step, "_additional_targets", {}).get(name) == "image"


ROUTES = (
    Route("albumentations", "Compose.__call__", _compose),
    Route("albumentations", "BasicTransform.__call__", _step),
    Route("albumentations", "BasicTransform.apply_with_params", _apply),
)
