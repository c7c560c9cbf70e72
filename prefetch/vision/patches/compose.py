"""Runs torchvision's `Compose` and v2 steps with less overhead, and times each step.

An ending is a step that makes a tensor and the pointwise steps after it, such as `ToTensor` and
`Normalize`. It becomes one table. A stock step is the library's own class, with no hook or patch.
"""

import sys
from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from types import FunctionType
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from prefetch.torch_private import has_forward_hooks
from prefetch.vision.context import active, timed
from prefetch.vision.floats.obstacles import attribute_of, name_of
from prefetch.vision.floats.table import INTERLEAVED, PLANAR, Floats, Frame, derive, levels
from prefetch.vision.floats.tensor import lazy, recording
from prefetch.vision.patches.floats import MODES, channels_last
from prefetch.vision.patching import Function, Route
from prefetch.vision.plan.image import later_pixels_of
from prefetch.vision.session import Session

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_HOMES = (f"{_V1}.", "timm.data.transforms")
_IMAGES = PIL.Image.Image, Tensor

# The steps that make a tensor of a PIL image, with the order of its memory.
_OPENERS = {
    **dict.fromkeys(("ToTensor", "MaybeToTensor"), PLANAR),
    **dict.fromkeys(("PILToTensor", "ToImage"), INTERLEAVED),
}
# The pointwise steps that may follow, with the attributes that say what each one does.
_SETTINGS = {
    "Normalize": ("mean", "std", "inplace"),
    "ConvertImageDtype": ("dtype",),
    "ToDtype": ("dtype", "scale"),
    "ToPureTensor": (),
}


def _compose(original: Function, self: Any, img: Any) -> Any:
    steps = self.transforms
    return _run(steps, img) if type(steps) in (list, tuple) else original(self, img)


def _compose_v2(original: Function, self: Any, *inputs: Any) -> Any:
    if len(inputs) == 1:
        return _compose(original, self, *inputs)
    time_steps(self.transforms)
    return original(self, *inputs)


def _run(steps: Sequence[Any], image: Any) -> Any:
    state, position, is_timed = recording(), 0, time_steps(steps)
    outer = state.step
    try:
        while position < len(steps):
            step = state.step = steps[position]
            if is_timed:
                with timed(name_of(step)):
                    image, position = _advance(steps, position, image)
            else:
                image, position = _advance(steps, position, image)
    finally:
        state.step = outer
    return image


def _advance(steps: Sequence[Any], start: int, image: Any) -> tuple[Any, int]:
    """Run one step, or a whole ending that is pointwise. Returns the result and the next step."""
    step = steps[start]
    order = _OPENERS.get(_stock_name(step.__class__))
    if order and isinstance(image, PIL.Image.Image) and image.mode in MODES and _is_stock(step):
        stop = start + 1
        settings: list[Any] = []
        while stop < len(steps) and (name := _stock_name(steps[stop].__class__)) in _SETTINGS:
            if not _is_stock(steps[stop]):
                break
            settings += map(vars(steps[stop]).get, _SETTINGS[name])
            stop += 1
        ending, channels = steps[start:stop], len(image.mode)
        derived = derive(levels(channels), (*map(type, ending),), settings, partial(_end, ending))
        if derived and derived.table.channels == channels and image.width and image.height:
            frame = Frame(later_pixels_of(image), derived.table)
            return lazy(Floats([frame], (), order if channels > 1 else PLANAR), derived.kind), stop
    return step(image), start + 1


def _end(steps: Sequence[Any], pixels: Tensor) -> Any:
    array = channels_last(pixels)
    image = PIL.Image.fromarray(array[..., 0] if len(pixels) == 1 else array)
    return reduce(lambda value, step: step(value), steps, image)


@lru_cache(maxsize=256)
def _stock_name(cls: type) -> str:
    """The name of a stock class. Empty for a user's subclass, which may compute anything."""
    return cls.__name__ if cls.__module__.startswith(_HOMES) else ""


def _is_stock(step: Any) -> bool:
    own = vars(step)
    return not (has_forward_hooks(own) or "forward" in own or "transform" in own)


def _forward(original: Function, self: Any, *inputs: Any, by_chance: bool = False) -> Any:
    """Run a v2 step on one image without flattening it as a pytree, which is most of the cost."""
    if len(inputs) != 1 or not isinstance(image := inputs[0], _IMAGES):
        return original(self, *inputs)
    self.check_inputs([image])
    if by_chance and _is_skipped(self.p):
        return image
    if self._needs_transform_list([image])[0]:
        return self.transform(image, self.make_params([image]))
    self.make_params([])  # for its draws and its errors
    return image


def _is_skipped(p: Any) -> Any:
    """`torch.rand(1) >= p` without a second tensor."""
    draw = torch.rand(1)
    is_usual = type(p) is float and draw.dtype is torch.float32
    return draw.item() >= in_float32(p) if is_usual else draw >= p


@lru_cache(maxsize=64)
def in_float32(probability: float) -> float:
    """Round a probability to float32, as torch does when it compares a draw with it."""
    return float(np.float32(probability))


def start_timing(session: Session) -> None:
    """Time each of torchvision's steps under its own name, whoever calls it, for one batch."""
    classes = [getattr(sys.modules.get(_V2), "Transform", None)]
    if (module := sys.modules.get(f"{_V1}.transforms")) is not None:
        classes += [getattr(module, name) for name in module.__all__ if name != "Compose"]
    for cls in filter(None, classes):
        _time_class(cls, session.tensors.timed_classes)


def time_steps(steps: Any) -> bool:
    """Time the classes of `steps` too, if this batch is timed. Returns whether it is."""
    if active.report.stopwatch is None:
        return False
    if isinstance(steps, list | tuple | torch.nn.ModuleList | torch.nn.Sequential):
        for step in steps:
            _time_class(type(step), recording().timed_classes)
    return True


def _time_class(cls: Any, timed_classes: dict[type, Any]) -> None:
    # As the class stores it: `cls.__call__` would make a static method look like an ordinary one.
    call = next((vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None)
    if type(call) is not FunctionType or hasattr(call, "is_timed") or cls.__name__ == "Compose":
        return

    def timed_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return call(self, *args, **kwargs)
        is_sequential = isinstance(self, torch.nn.Sequential)
        time_steps(self if is_sequential else attribute_of(self, "transforms"))
        with timed(name_of(self)):
            return call(self, *args, **kwargs)

    vars(timed_call).update(is_timed=True, __wrapped__=call)
    timed_classes[cls], cls.__call__ = vars(cls).get("__call__"), timed_call


def stop_timing(timed_classes: dict[Any, Any]) -> None:
    while timed_classes:
        cls, call = timed_classes.popitem()
        if call is None:
            del cls.__call__
        else:
            cls.__call__ = call


ROUTES = (
    Route(_V1, "Compose.__call__", _compose),
    Route(_V2, "Compose.forward", _compose_v2),
    Route(_V2, "Transform.forward", _forward),
    Route(_V2, "_transform._RandomApplyTransform.forward", partial(_forward, by_chance=True)),
)
