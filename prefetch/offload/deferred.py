"""An image whose normalization is still to come."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from prefetch.batch.tree import Tree
from prefetch.normalize import Normalize
from prefetch.normalize.formula import Numbers
from prefetch.offload.obstacles import note

_READS_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}


class Normalization(NamedTuple):
    """What the last steps of a transform do to uint8 pixels."""

    mean: Numbers
    std: Numbers
    max_value: float
    dtype: torch.dtype

    def options(self) -> dict[str, Any]:
        return self._asdict() | {"channel_dim": -3}

    def __str__(self) -> str:
        return f"(x / {self.max_value:g} - {self.mean}) / {self.std} in {self.dtype}"


class Deferred(Tensor):
    """What the dataset gets from its transform: the float image's shape and dtype, but no values.

    The dataset may pass it on or stack it. Any other use is noted as an obstacle, on whichever
    sample it happens, so that nothing ever computes with raw pixels in place of normalized ones.
    """

    pixels: Tensor
    normalization: Normalization

    @classmethod
    def of(cls, pixels: Tensor, normalization: Normalization) -> Self:
        blank = torch.full((), math.nan, dtype=normalization.dtype).expand(pixels.shape)
        image = blank.as_subclass(cls)
        image.pixels, image.normalization = pixels, normalization
        return image

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _READS_NO_VALUE:
            return super().__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        if func is torch.stack and (stacked := _stack(*args, **kwargs)) is not None:
            return stacked
        return _use(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Constructors, such as `torch.tensor(image)`, do not ask `__torch_function__`."""
        return _use(func, args, kwargs or {})

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(image, tv_tensors.Image)` answers as it would for the float image."""
        return type(self.pixels)


def _use(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", func)
    if name == "__get__":
        name = getattr(func, "__self__").__name__  # noqa: B009
    note(f"the dataset goes on to use the normalized image, in `{name}`")
    tree = Tree((args, kwargs))
    args, kwargs = tree.build([_values(leaf) for leaf in tree.leaves])
    return func(*args, **kwargs)


def _values(image: Tensor) -> Tensor:
    if not isinstance(image, Deferred):
        return image
    return Normalize(**image.normalization.options())(image.pixels)


def _stack(tensors: Any, dim: int = 0, **others: Any) -> Deferred | None:
    """Views or frames along a new first dimension can be normalized together."""
    kinds = {getattr(image, "normalization", None) for image in tensors}
    if dim != 0 or others or len(kinds) != 1 or None in kinds:
        return None
    return Deferred.of(torch.stack([image.pixels for image in tensors]), tensors[0].normalization)
