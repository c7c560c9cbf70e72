"""What is still to be done to uint8 pixels."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefetch.normalize.formula import Numbers

_FLOAT = {float}
_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Normalization(NamedTuple):
    """`(x / max_value - mean) / std` in `dtype`. Without `mean` and `std`, only the scaling."""

    dtype: torch.dtype
    max_value: int
    mean: Numbers | None = None
    std: Numbers | None = None
    divides: bool = True  # torchvision's v2 multiplies by the reciprocal, which rounds otherwise

    @property
    def is_scaling(self) -> bool:
        return self.mean is None

    @property
    def channels(self) -> int | None:
        """How many the statistics are for, or None if for any number."""
        statistic = self.mean if isinstance(self.mean, tuple) else self.std
        return len(statistic) if isinstance(statistic, tuple) else None

    def agrees_with(self, other: "Normalization") -> bool:
        return self is other or self[:4] == other[:4]

    def apply(self, pixels: Tensor) -> Tensor:
        """Step by step, so that the result is torchvision's to the last bit."""
        values = pixels.to(self.dtype)
        if self.max_value != 1:
            _ = values.div_(self.max_value) if self.divides else values.mul_(1 / self.max_value)
        if self.is_scaling:
            return values
        mean, std = (values.new_tensor(s).view(-1, 1, 1) for s in (self.mean, self.std))
        return values.sub_(mean).div_(std)

    def __str__(self) -> str:
        scaled = f"x / {self.max_value}"
        formula = scaled if self.is_scaling else f"({scaled} - {self.mean}) / {self.std}"
        return f"{formula} in {self.dtype}"


@lru_cache(maxsize=16)
def scaling(dtype: torch.dtype, max_value: int = 255, divides: bool = True) -> Normalization | None:
    """None if `dtype` is not one of the usual floats."""
    return Normalization(dtype, max_value, divides=divides) if dtype in _DTYPES else None


def with_statistics(scaled: Normalization, mean: Any, std: Any) -> Normalization | None:
    """None unless each is one number, or one a channel, that the device can use."""
    return _with_statistics(scaled, _flat(mean), _flat(std))


@lru_cache(maxsize=64)
def _with_statistics(
    scaled: Normalization, mean: tuple[float, ...], std: tuple[float, ...]
) -> Normalization | None:
    lengths = {len(mean), len(std)} - {1}
    if 0 in lengths or len(lengths) > 1:
        return None
    if not all(map(math.isfinite, mean + std)) or min(map(abs, std)) < 1e-6:
        return None
    one_or_each = (values[0] if len(values) == 1 else values for values in (mean, std))
    return scaled._replace(mean=next(one_or_each), std=next(one_or_each))


def _flat(statistic: Any) -> tuple[float, ...]:
    """Empty if it is anything but numbers that torchvision lines up with the channels."""
    if type(statistic) in (list, tuple) and _FLOAT.issuperset(map(type, statistic)):
        return tuple(statistic)
    try:
        array = np.array(statistic.tolist() if isinstance(statistic, Tensor) else statistic, float)
    except (TypeError, ValueError, RuntimeError):
        return ()
    return tuple(array.ravel().tolist()) if array.ndim < 2 or array.shape[1:] == (1, 1) else ()
