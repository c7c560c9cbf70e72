"""Torchvision's `Compose`: each step by name, and the usual endings in one go.

The rows in `torchvision.py` give the same results step by step. But a v2 step takes longer to
look at its input than a cached or a small image takes to load.
"""

import sys
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import PIL.Image
import torch
from torch import Tensor

from prefetch.torch_private import has_forward_hooks
from prefetch.vision.record.floats import MODES, pending_floats, pixels_to_scale
from prefetch.vision.record.patching import Route
from prefetch.vision.record.tensor import lazy
from prefetch.vision.session import Session, current
from prefetch.vision.tensors.normalization import Normalization, scaling, with_statistics
from prefetch.vision.tensors.pending import Pending, interleaved


class _Role(Enum):
    TO_TENSOR = auto()
    TO_UINT8 = auto()
    TO_IMAGE = auto()
    CAST = auto()
    CAST_V2 = auto()
    NORMALIZE = auto()
    NORMALIZE_V2 = auto()
    TO_PURE = auto()


_ROLES = {
    ("timm", "MaybeToTensor"): _Role.TO_TENSOR,
    ("v1", "ToTensor"): _Role.TO_TENSOR,
    ("v1", "PILToTensor"): _Role.TO_UINT8,
    ("v1", "ConvertImageDtype"): _Role.CAST,
    ("v1", "Normalize"): _Role.NORMALIZE,
    ("v2", "ToTensor"): _Role.TO_TENSOR,
    ("v2", "PILToTensor"): _Role.TO_UINT8,
    ("v2", "ToImage"): _Role.TO_IMAGE,
    ("v2", "ToDtype"): _Role.CAST_V2,
    ("v2", "ConvertImageDtype"): _Role.CAST_V2,
    ("v2", "Normalize"): _Role.NORMALIZE_V2,
    ("v2", "ToPureTensor"): _Role.TO_PURE,
}
_MODULES = {
    "timm": "timm.data.transforms",
    "v1": "torchvision.transforms",
    "v2": "torchvision.transforms.v2",
}
_TO_TENSOR, _TO_UINT8, _TO_IMAGE, _CAST, _CAST_V2, _NORMALIZE, _NORMALIZE_V2, _TO_PURE = _Role


def _compose(original: Callable[..., Any], self: Any, img: Any) -> Any:
    session: Any = current()
    if type(self.transforms) not in (list, tuple):
        return original(self, img)
    return _run(session, self.transforms, img)


def _compose_v2(original: Callable[..., Any], self: Any, *inputs: Any) -> Any:
    if len(inputs) == 1 and type(self.transforms) in (list, tuple):
        return _compose(original, self, *inputs)
    if len(inputs) < 2:
        return original(self, *inputs)
    session: Any = current()
    for step in self.transforms:
        inputs = session.run_step(step, *inputs)
    return inputs


def _run(session: Session, steps: Sequence[Any], image: Any) -> Any:
    position = 0
    while position < len(steps):
        step, ending = steps[position], None
        if _role_of_class(step.__class__):
            with session.time_step(step):
                ending = _ending(steps, position, image)
        image, position = ending or (session.run_step(step, image), position + 1)
    return image


def _ending(steps: Sequence[Any], position: int, image: Any) -> tuple[Tensor, int] | None:
    """The result of the known steps from `position` on, and where the others begin."""
    start = _to_float(steps, position, image)
    if start is None:
        return None
    pending, kind, position = start
    role = _role(steps, position)
    if role is _NORMALIZE or role is _NORMALIZE_V2:
        step = steps[position]
        normalization = with_statistics(pending.normalization, step.mean, step.std)
        if normalization is not None and normalization.channels in (None, pending.shape[-3]):
            pending.normalization = normalization
            kind, position = Tensor if role is _NORMALIZE else kind, position + 1
            role = _role(steps, position)
    if role is _TO_PURE:
        kind, position = Tensor, position + 1
    return lazy(pending, kind), position


def _to_float(
    steps: Sequence[Any], position: int, image: Any
) -> tuple[Pending, type[Tensor], int] | None:
    role = _role(steps, position)
    if role is _TO_TENSOR:
        scaled = scaling(torch.get_default_dtype())
        if scaled is None or (pixels := pixels_to_scale(image, prefer_planes=True)) is None:
            return None
        return Pending([pixels], pixels.shape, scaled), Tensor, position + 1
    if role is _TO_UINT8 or role is _TO_IMAGE:
        scaled = _cast(steps, position + 1)
        if scaled is None or not (isinstance(image, PIL.Image.Image) and image.mode in MODES):
            return None
        if (pixels := pixels_to_scale(image)) is None:
            return None
        is_image = role is _TO_IMAGE and not scaled.divides
        kind = sys.modules["torchvision.tv_tensors"].Image if is_image else Tensor
        shape = pixels.shape
        return Pending([pixels], shape, scaled, interleaved(shape)), kind, position + 2
    scaled = _cast(steps, position)
    if scaled is None or (pending := pending_floats(image, scaled)) is None:
        return None
    return pending, Tensor if scaled.divides else type(image), position + 1


def _cast(steps: Sequence[Any], position: int) -> Normalization | None:
    role = _role(steps, position)
    if (role is not _CAST and role is not _CAST_V2) or isinstance(steps[position].dtype, dict):
        return None
    step = steps[position]
    return scaling(step.dtype, 255 if vars(step).get("scale", True) else 1, role is _CAST)


def _role(steps: Sequence[Any], position: int) -> _Role | None:
    if position >= len(steps):
        return None
    role = _role_of_class(steps[position].__class__)
    return None if role is None or _is_altered(vars(steps[position])) else role


@lru_cache(maxsize=256)
def _role_of_class(cls: type) -> _Role | None:
    """By the exact class, as a subclass may compute anything."""
    for library, module in _MODULES.items():
        role = _ROLES.get((library, cls.__name__))
        if role is not None and getattr(sys.modules.get(module), cls.__name__, None) is cls:
            return role if cls.__module__.startswith(module) else None
    return None


def _is_altered(attributes: dict[str, Any]) -> bool:
    """Whether a module has hooks, or methods of its own."""
    return has_forward_hooks(attributes) or "forward" in attributes or "transform" in attributes


ROUTES = (
    Route(_MODULES["v1"], "Compose.__call__", _compose),
    Route(_MODULES["v2"], "Compose.forward", _compose_v2),
)
