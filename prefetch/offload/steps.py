"""Running a torchvision transform up to its last steps: to float, then `Normalize`.

Steps are known by their exact class, because a subclass may compute anything.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets.vision import StandardTransform
from torchvision.transforms import v2

from prefetch.normalize.formula import Numbers
from prefetch.offload.deferred import Deferred, Normalization
from prefetch.offload.obstacles import is_deferring, note

_TO_TENSOR = (v1.ToTensor, v2.ToTensor)
_TO_FLOAT = (*_TO_TENSOR, v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
_NORMALIZE = (v1.Normalize, v2.Normalize)


def stand_in_for(transform: Any) -> Any:
    if type(transform) is StandardTransform:
        return StandardTransform(stand_in_for(transform.transform), transform.target_transform)
    has_work = any(isinstance(step, _TO_FLOAT + _NORMALIZE) for step in _flatten(transform))
    return _StandIn(transform) if has_work else transform


def _flatten(transform: Any) -> list[Any]:
    if type(transform) in (v1.Compose, v2.Compose):
        return [step for inner in transform.transforms for step in _flatten(inner)]
    if type(transform) is torch.nn.Sequential:
        return [step for inner in transform for step in _flatten(inner)]
    return [] if type(transform) in (torch.nn.Identity, v2.Identity) else [transform]


class _StandIn:
    """Looks at the steps on every call, so that it follows whatever is done to them."""

    def __init__(self, transform: Any) -> None:
        self.__dict__["_transform"] = transform

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Datasets choose how to call a transform by `isinstance`."""
        return type(self._transform)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_transform"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._transform, name, value)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        steps = _flatten(self._transform)
        tail = _find_tail(steps) if is_deferring() and not named else None
        if tail is None:
            return self._transform(*inputs, **named)
        sample = inputs if len(inputs) > 1 else inputs[0]
        for step in steps[: -len(tail.steps)]:
            sample = step(*sample) if len(inputs) > 1 else step(sample)
        return tail.defer(sample)


def _find_tail(steps: list[Any]) -> "_Tail | None":
    rest = list(steps)
    unwrap = rest.pop() if rest and type(rest[-1]) is v2.ToPureTensor else None
    normalize = rest.pop() if rest and type(rest[-1]) in _NORMALIZE else None
    if rest and type(rest[-1]) in _TO_FLOAT and not any(type(s) in _NORMALIZE for s in rest):
        return _Tail(rest[-1], normalize, unwrap)
    note(_why_no_tail(steps))
    return None


def _why_no_tail(steps: list[Any]) -> str:
    names = [getattr(step, "__name__", type(step).__name__) for step in steps]
    for step, name in zip(steps, names, strict=True):
        if isinstance(step, _TO_FLOAT + _NORMALIZE) and type(step) not in _TO_FLOAT + _NORMALIZE:
            return f"{name} is a subclass of a torchvision step, and may compute something else"
    normalize = next((i for i, step in enumerate(steps) if type(step) in _NORMALIZE), len(steps))
    if later := [name for name in names[normalize + 1 :] if name != "ToPureTensor"]:
        return f"Normalize is followed by {', '.join(later)}"
    to_float = [i for i, step in enumerate(steps[:normalize]) if type(step) in _TO_FLOAT]
    if not to_float:
        return "no ToTensor, ToDtype or ConvertImageDtype comes before Normalize"
    later = names[to_float[-1] + 1 : normalize]
    return f"{names[to_float[-1]]} is followed by {', '.join(later)}, working on floats"


@dataclass
class _Tail:
    to_float: Any
    normalize: Any | None
    unwrap: Any | None

    @property
    def steps(self) -> list[Any]:
        return [step for step in (self.to_float, self.normalize, self.unwrap) if step is not None]

    def defer(self, sample: Any) -> Any:
        if type(self.to_float) in _TO_TENSOR:
            return self.defer_image(sample, _to_tensor(sample))
        if _is_image(sample):
            return self.defer_image(sample, sample.clone())  # the dataset may refill its own
        if all(isinstance(step, v2.Transform) for step in self.steps):
            return _WholeSample(self)(sample)
        return self.defer_image(sample, None)

    def defer_image(self, image: Any, pixels: Tensor | None) -> Any:
        if pixels is None or pixels.dtype != torch.uint8 or pixels.ndim < 3:
            given = f"{type(self.to_float).__name__} is given {_describe(image)}"
            return self._give_up(image, f"{given}, not one image of 8 bits a channel")
        dtype = self._dtype_for(image)
        if dtype is None or not dtype.is_floating_point:
            return self._give_up(image, f"{type(self.to_float).__name__} makes no float image")
        mean = _per_channel(getattr(self.normalize, "mean", 0))
        std = _per_channel(getattr(self.normalize, "std", 1))
        if mean is None or std is None:
            return self._give_up(image, "Normalize does not have one mean and std a channel")
        if self.unwrap is not None:
            pixels = pixels.as_subclass(Tensor)
        broadcasts = isinstance(self.normalize, v2.Normalize) and not self.normalize.inplace
        if broadcasts and isinstance(mean, tuple) and pixels.shape[-3] == 1:
            pixels = pixels.repeat_interleave(len(mean), dim=-3).as_subclass(type(pixels))
        max_value = 255 if getattr(self.to_float, "scale", True) else 1
        return Deferred.of(pixels, Normalization(mean, std, max_value, dtype))

    def _dtype_for(self, image: Any) -> torch.dtype | None:
        dtype: Any = getattr(self.to_float, "dtype", torch.get_default_dtype())
        return dtype.get(type(image), dtype.get("others")) if isinstance(dtype, dict) else dtype

    def _give_up(self, image: Any, obstacle: str) -> Any:
        note(obstacle)
        for step in self.steps:
            image = step(image)
        return image


class _WholeSample(v2.Transform):
    """Picks the images of a sample as v2 does. Masks and boxes go through the steps themselves."""

    def __init__(self, tail: _Tail) -> None:
        super().__init__()
        self.tail = tail

    def check_inputs(self, flat_inputs: list[Any]) -> None:
        for step in self.tail.steps:
            step.check_inputs(flat_inputs)

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        if _is_image(inpt):
            return self.tail.defer_image(inpt, inpt.clone())
        for step in self.tail.steps:
            inpt = step(inpt)
        return inpt


def _is_image(value: Any) -> bool:
    if isinstance(value, tv_tensors.TVTensor):
        return isinstance(value, tv_tensors.Image | tv_tensors.Video)
    return isinstance(value, Tensor)


def _to_tensor(image: Any) -> Tensor | None:
    """What `ToTensor` would scale, left in the order (H, W, C) in which it lies in memory."""
    if isinstance(image, PIL.Image.Image):
        array = np.array(image.convert("L") if image.mode == "1" else image)
    elif isinstance(image, np.ndarray) and image.ndim in (2, 3):
        array = image.copy()  # the dataset may refill its own
    else:
        return None
    if array.dtype != np.uint8:
        return None
    return torch.from_numpy(np.atleast_3d(array).transpose(2, 0, 1))


def _per_channel(statistic: Any) -> Numbers | None:
    """One value is for any number of channels, as torchvision broadcasts it."""
    array = np.asarray(statistic, dtype=np.float64)
    if array.ndim > 1 and array.shape[1:] != (1, 1):
        return None
    values = tuple(array.ravel().tolist())
    return values[0] if len(values) == 1 else values


def _describe(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        return f"a PIL image of mode {value.mode}"
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} values of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
