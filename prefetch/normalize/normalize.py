from typing import Any

import torch
from torch import Tensor

from prefetch.normalize.constants import Constants
from prefetch.normalize.formula import Formula, Statistic
from prefetch.subclass import like, plain

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Normalize:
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
        self._arithmetic = self._formula != Formula(None, None, None)
        self.channel_dim, self.dtype, self.channels_last = channel_dim, dtype, channels_last
        self.path: str | None = None
        self._constants: dict[Any, Constants] = {}

    @property
    def is_identity(self) -> bool:
        return not self._arithmetic and self.dtype is None and not self.channels_last

    def check_range(self, x: Tensor) -> None:
        pass

    def __call__(self, x: Tensor) -> Tensor:
        source = plain(x)
        layout = _CHANNELS_LAST.get(x.ndim) if self.channels_last else None
        if not self._arithmetic:
            return like(
                source.to(dtype=self.dtype, memory_format=layout or torch.preserve_format), x
            )
        out = torch.empty(
            x.shape, dtype=self.dtype or torch.float32, device=x.device, memory_format=layout
        )
        if x.numel():
            key = x.device, x.dtype
            if key not in self._constants:
                values = self._formula.constants(
                    self._formula.max_value_for(x.dtype), torch.float32
                )
                self._constants[key] = Constants(values, x.device)
            constants = self._constants[key]
            constants.hold_for_current_stream()
            divisor, shift = constants.along(
                (-3 if self.channel_dim is None else self.channel_dim) % x.ndim, x.ndim
            )
            torch.addcdiv(shift, source, divisor, out=out)
        self.path = "fused torch operator"
        return like(out, x)
