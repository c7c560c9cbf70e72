"""`Normalize`: its options, and the checks of its input."""

import json
import warnings
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from prefetch.buffers import BufferPool
from prefetch.normalize.conversion import KERNEL, Conversion, ScaleAndShift, TableLookup
from prefetch.normalize.formula import Formula, Statistic
from prefetch.normalize.layout import CHANNELS_LAST, broadcast_shape
from prefetch.subclass import like, plain
from prefetch.torch_private import constant_when_compiled


class Normalize:
    """Computes `(x / max_value - mean) / std` on the device and the current stream of `x`.

    For uint8 input it gives the bits of torchvision's `ToTensor` and `Normalize` on the CPU.
    The shape stays and the input is never written. With none of `mean`, `std` and `max_value`
    there is no arithmetic: `dtype` only casts, and `channels_last` only changes the layout.

    Args:
        mean, std: One number for all channels, or a sequence with one for each.
        max_value: The input value that stands for 1.0. By default 255 for uint8, 65535 for
            uint16 and 1 for floats. Pass 1 if the statistics are in the data's own units.
        channel_dim: Where the channels are. -3 by default; required from five dimensions up.
        dtype: What the result is rounded to, float32 by default. The arithmetic is in float32
            unless this is float64.
        channels_last: Give 4-D and 5-D results that memory format, not the contiguous one.

    Attributes:
        path: Which implementation served the last call and, if not the fastest, why.
    """

    def __init__(
        self,
        mean: Statistic | None = None,
        std: Statistic | None = None,
        *,
        max_value: float | None = None,
        channel_dim: int | None = None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
    ) -> None:
        self._formula = Formula.parse(mean, std, max_value)
        self._has_arithmetic = self._formula != Formula(None, None, None)
        if channel_dim is not None and type(channel_dim) is not int:
            raise TypeError(f"channel_dim must be an int, such as 1 or -1, got {channel_dim!r}")
        if not isinstance(channels_last, bool):
            raise TypeError(f"channels_last must be True or False, got {channels_last!r}")
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, got {dtype!r}")
        if self._has_arithmetic and dtype is not None and not dtype.is_floating_point:
            raise ValueError(
                f"dtype={dtype} cannot hold normalized values; use a floating-point type, "
                "or leave out mean, std and max_value to only cast"
            )
        self._channel_dim = channel_dim
        self._dtype = (dtype or torch.float32) if self._has_arithmetic else dtype
        self.channels_last = channels_last
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.path: str | None = None
        self._range_is_unchecked = self._has_arithmetic and self._formula.max_value is None
        self._formula_json = json.dumps(astuple(self._formula))
        self._conversions: dict[tuple[torch.dtype, torch.device], Conversion] = {}
        self._outputs = BufferPool(limit=4)

    @property
    def is_identity(self) -> bool:
        """Whether no option does anything."""
        return self._dtype is None and not self.channels_last

    @property
    def has_arithmetic(self) -> bool:
        """Whether it changes values, and not only their dtype or layout."""
        return self._has_arithmetic

    def __call__(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"Normalize takes a tensor, got {type(x).__name__}; convert it first")
        if torch.compiler.is_compiling():
            return self._trace(x)
        source = x if type(x) is Tensor else plain(x)
        if source.is_cuda and (result := self._replay(source)) is not None:
            self.path = KERNEL
            return result if source is x else like(result, x)
        self.check_range(x)
        if self._has_arithmetic and source.numel():
            result, self.path = self._normalize(source)
        else:
            result, self.path = self._convert(source), "no arithmetic"
        return x if result is source else like(result, x)

    def check_range(self, x: Tensor, *, may_wait: bool = False) -> None:
        """Warn if the first non-empty tensor has floats far outside 0..1.

        One on a device is checked only with `may_wait`, as that synchronizes.
        """
        if not (self._range_is_unchecked and (may_wait or x.is_cpu) and _is_dense(x) and x.numel()):
            return
        self._range_is_unchecked = False
        if not x.is_floating_point():
            return
        values = plain(x).detach()
        low, high = map(float, torch.aminmax(values.float() if x.itemsize == 1 else values))
        if low < -0.5 or high > 1.5:  # resampling overshoots 0..1 by less than this
            warnings.warn(
                f"Normalize expects floats in 0..1, but these span {low:.4g}..{high:.4g}. "
                "If they are already normalized, leave out mean and std. If they are 0-255, pass "
                "max_value=255. If mean and std are in the data's own units, pass max_value=1.",
                stacklevel=3,
            )

    def _convert(self, x: Tensor) -> Tensor:
        dtype = self._dtype or x.dtype
        if not (self.channels_last and x.ndim in CHANNELS_LAST and _is_dense(x)):
            return x.to(dtype)
        memory_format = CHANNELS_LAST[x.ndim]
        # `to` alone leaves a strided tensor as it is if its order looks right.
        return x.to(dtype, memory_format=memory_format).contiguous(memory_format=memory_format)

    def _normalize(self, x: Tensor) -> tuple[Tensor, str]:
        if not _is_dense(x):
            raise TypeError(
                "cannot normalize a sparse, nested or quantized tensor; "
                "use its to_dense(), unbind() or dequantize() first"
            )
        dim, conversion = self._find_channels(x.shape), self._conversion_for(x)
        if reason := _why_operators(x):
            conversion.table.hold_for_current_stream()
            result = conversion.compute(x, conversion.table.values, broadcast_shape(x.shape, dim))
            return self._finish(result), f"torch operators ({reason})"
        return conversion(x, dim, self.channels_last, self._outputs)

    def _replay(self, x: Tensor) -> Tensor | None:
        """The result, if the kernel has served an input like this one before."""
        conversion = self._conversions.get((x.dtype, x.device))
        if conversion is None or x.is_nested or x.layout is not torch.strided or _why_operators(x):
            return None
        return conversion.replay(x, self.channels_last)

    def _trace(self, x: Tensor) -> Tensor:
        """Normalize by operators and without state, for `torch.compile` and `torch.export`."""
        if not self._has_arithmetic:
            return self._convert(x)
        broadcast = broadcast_shape(x.shape, self._find_channels(x.shape))
        max_value = self._formula.max_value_for(x.dtype)
        precision = torch.float64 if self._dtype == torch.float64 else torch.float32
        if x.dtype == torch.uint8:
            rows, compute = _table_rows(self._formula_json, precision), TableLookup.compute
        else:
            rows, compute = self._formula.rows(max_value), ScaleAndShift.compute
        values = torch.tensor(rows, dtype=precision, device=x.device)
        return self._finish(compute(x, values, broadcast))

    def _finish(self, result: Tensor) -> Tensor:
        result = self._convert(result)
        is_laid_out = self.channels_last and result.ndim in CHANNELS_LAST
        return result if is_laid_out else result.contiguous()

    def _find_channels(self, shape: torch.Size) -> int | None:
        channels, ndim = self._formula.channels, len(shape)
        if channels is None:
            return None
        if self._channel_dim is None and ndim >= 5:
            raise ValueError(
                f"shape {tuple(shape)} does not say where its channels are; pass channel_dim, "
                "such as 1 for (N, C, T, H, W) or 2 for (N, T, C, H, W)"
            )
        dim = -3 if self._channel_dim is None else self._channel_dim
        if not -ndim <= dim < ndim or shape[dim] != channels:
            raise ValueError(
                f"the statistics are for {channels} channel(s), but shape {tuple(shape)} does not "
                f"have that many at channel_dim={dim}. Give one value per channel or a single "
                "number for all, or pass the right channel_dim (-1 for height, width, channel)"
            )
        return dim % ndim

    def _conversion_for(self, x: Tensor) -> Conversion:
        conversion = self._conversions.get((x.dtype, x.device))
        if conversion is None:
            formula, dtype = self._formula, self._dtype or torch.float32
            max_value = formula.max_value_for(x.dtype)
            if x.dtype == torch.uint8:
                table = torch.from_numpy(formula.table(max_value, dtype)).to(dtype)
                conversion = TableLookup(table, x.device, formula.steps(max_value, dtype))
            else:
                conversion = ScaleAndShift(formula.constants(max_value, dtype), dtype, x.device)
            self._conversions[x.dtype, x.device] = conversion
        return conversion

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_conversions": None, "_outputs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __repr__(self) -> str:
        options = vars(self._formula) | {
            "channel_dim": self._channel_dim,
            "dtype": self._dtype,
            "channels_last": self.channels_last or None,
        }
        given = (f"{name}={value}" for name, value in options.items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and not x.is_quantized


def _why_operators(x: Tensor) -> str | None:
    """Why torch operators must do the work, as autograd or a trace would miss a raw write."""
    if x.requires_grad:
        return "the input requires grad"
    if type(x) is not Tensor:
        return "a tensor subclass"
    return "being traced" if torch.jit.is_tracing() else None


@constant_when_compiled
def _table_rows(formula_json: str, precision: torch.dtype) -> list[list[float]]:
    """The table for a graph, whose own arithmetic a compiler would round otherwise.

    The formula comes as text, since `torch.compile` may turn a float into a variable.
    """
    formula = Formula.parse(*json.loads(formula_json))
    return formula.table(formula.max_value_for(torch.uint8), precision).tolist()
