"""The statistics of a `Normalize`, their checks, and the constants that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

Statistic = float | Sequence[float] | Tensor | np.ndarray
Numbers = float | tuple[float, ...]

_FULL_SCALE = {torch.uint8: 255.0, torch.uint16: 65535.0}


class Steps(NamedTuple):
    """Operations to apply in turn. Each has a row of `numbers`, with a column for each channel."""

    ufuncs: tuple[np.ufunc, ...]
    numbers: np.ndarray


@dataclass(frozen=True)
class Formula:
    """`(x / max_value - mean) / std`. None stands for an option that was left out."""

    mean: Numbers | None
    std: Numbers | None
    max_value: float | None

    @classmethod
    def parse(cls, mean: Statistic | None, std: Statistic | None, max_value: float | None) -> Self:
        means, stds = _parse("mean", mean), _parse("std", std)
        if isinstance(means, tuple) and isinstance(stds, tuple) and len(means) != len(stds):
            raise ValueError(
                f"mean has {len(means)} values and std has {len(stds)}; "
                "give one per channel, or a single number for all channels"
            )
        if 0 in _each(stds, 1):
            raise ValueError(f"std must not be zero, got {std!r}; use 1 to leave a channel as is")
        limit = _parse("max_value", max_value)
        if isinstance(limit, tuple) or (limit is not None and limit <= 0):
            raise ValueError(f"max_value must be one positive number, got {max_value!r}")
        return cls(means, stds, limit)

    @property
    def channels(self) -> int | None:
        """How many channels the input must have, or None if any number will do."""
        if isinstance(self.mean, tuple):
            return len(self.mean)
        return len(self.std) if isinstance(self.std, tuple) else None

    def max_value_for(self, dtype: torch.dtype) -> float:
        if dtype.is_complex:
            raise TypeError(f"cannot normalize {dtype}; split it with torch.view_as_real first")
        if self.max_value is not None:
            return self.max_value
        if dtype.is_floating_point:
            return 1.0
        if dtype not in _FULL_SCALE:
            raise ValueError(
                f"{dtype} has no usual range: pass max_value, the value that stands for 1.0 "
                "(max_value=1 if mean and std are in the data's own units)"
            )
        if max(_each(self.mean, 0) + _each(self.std, 1)) > 1:
            raise ValueError(
                f"{dtype} input is first divided by {_FULL_SCALE[dtype]:g}, but mean={self.mean} "
                f"or std={self.std} is above 1. Pass max_value=1 if they are in the data's own "
                f"units, or max_value={_FULL_SCALE[dtype]:g} if they are meant as they are"
            )
        return _FULL_SCALE[dtype]

    def rows(self, max_value: float) -> list[list[float]]:
        """Rows `scale`, `shift` and `1 / scale`, a column per channel, for `x * scale + shift`."""
        count = self.channels or 1
        means, stds = _each(self.mean, 0.0, count), _each(self.std, 1.0, count)
        divisors = [max_value * std for std in stds]
        shifts = [0 - mean / std for mean, std in zip(means, stds, strict=True)]
        return [[1 / divisor if divisor else math.inf for divisor in divisors], shifts, divisors]

    def constants(self, max_value: float, dtype: torch.dtype) -> np.ndarray:
        """`rows`, in the precision for results of `dtype`."""
        return self._finite(_numbers(self.rows(max_value), dtype), max_value)

    def steps(self, max_value: float, dtype: torch.dtype) -> Steps:
        """The arithmetic of torchvision's `ToTensor` and `Normalize`, which rounds three times."""
        count = self.channels or 1
        rows = (max_value,) * count, _each(self.mean, 0.0, count), _each(self.std, 1.0, count)
        return Steps((np.divide, np.subtract, np.divide), _numbers(rows, dtype))

    @np.errstate(all="ignore")
    def table(self, max_value: float, dtype: torch.dtype) -> np.ndarray:
        """The result of `steps` for each channel and each value of a uint8."""
        values = _numbers(range(256), dtype)
        for ufunc, numbers in zip(*self.steps(max_value, dtype), strict=True):
            values = ufunc(values, numbers[:, None])
        return self._finite(values, max_value)

    def _finite(self, values: np.ndarray, max_value: float) -> np.ndarray:
        if not np.isfinite(values).all():
            raise ValueError(
                f"mean={self.mean}, std={self.std} and max_value={max_value} overflow "
                f"torch.{values.dtype}; rescale them"
            )
        return values


@np.errstate(all="ignore")
def _numbers(values: Sequence[object], result: torch.dtype) -> np.ndarray:
    return np.array(values, np.float64 if result == torch.float64 else np.float32)


def _each(numbers: Numbers | None, default: float, count: int = 1) -> tuple[float, ...]:
    if isinstance(numbers, tuple):
        return numbers
    return (default if numbers is None else numbers,) * count


def _parse(name: str, given: Any) -> Numbers | None:
    if given is None:
        return None
    value = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    try:
        numbers = tuple(map(_number, value)) if isinstance(value, Sequence) else _number(value)
    except (TypeError, ValueError, RuntimeError):
        numbers = ()
    if numbers == ():
        raise TypeError(f"{name} must be a number or a flat sequence of numbers, got {given!r}")
    if not all(map(math.isfinite, _each(numbers, 0))):
        raise ValueError(f"{name} must be finite, got {given!r}")
    return numbers


def _number(value: Any) -> float:
    if isinstance(value, str | bool):  # float() would accept both
        raise TypeError
    return float(value)
