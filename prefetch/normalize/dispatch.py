"""Picks the fastest implementation that applies to a tensor."""

import torch
from torch import Tensor

from prefetch.buffers import BufferPool
from prefetch.normalize import cpu, cuda
from prefetch.normalize.constants import Constants
from prefetch.normalize.layout import Layout
from prefetch.normalize.replay import Replay

KERNEL = "Triton kernel"


def run(
    x: Tensor, constants: Constants, layout: Layout, dtype: torch.dtype, outputs: BufferPool
) -> tuple[Tensor, str, Replay | None]:
    """The normalized tensor, the name of the path that made it, and a replay if it has one."""
    if reason := _why_torch_operators(x):
        result = _fused(x, constants, layout).to(dtype)
        result = result.contiguous(memory_format=layout.memory_format)
        return result, f"torch operators ({reason})", None
    if x.is_cpu:
        result = cpu.allocate(outputs, x.shape, layout.strides, dtype)
    else:
        result = torch.empty_strided(x.shape, layout.strides, dtype=dtype, device=x.device)
    return result, *_fill(result, x, constants, layout)


def _why_torch_operators(x: Tensor) -> str | None:
    """Why torch operators must do the work, as autograd or a trace would miss a raw write."""
    if x.requires_grad:
        return "the input requires grad"
    if type(x) is not Tensor:
        return "a tensor subclass"
    if torch.jit.is_tracing():
        return "being traced"
    return None


def _fill(
    result: Tensor, x: Tensor, constants: Constants, layout: Layout
) -> tuple[str, Replay | None]:
    if not (x.is_cpu or x.is_cuda):
        reason = f"no kernel for {x.device.type}"
    elif layout.blocks is None or x.is_neg():
        reason = "unusual strides"
    elif x.is_cuda:
        outcome = cuda.normalize(x, result, constants, layout.blocks)
        if not isinstance(outcome, str):
            return KERNEL, outcome
        reason = outcome
    elif cpu.can_read(x.dtype):
        cpu.normalize(x, result, constants, layout.blocks)
        return "CPU chunks", None
    else:
        reason = f"{x.dtype} input"
    _fused(x, constants, layout, out=result)
    return f"fused torch operator ({reason})", None


def _fused(x: Tensor, constants: Constants, layout: Layout, out: Tensor | None = None) -> Tensor:
    # Not addcmul, whose single rounding makes 255 / 127.5 - 1 come out above 1.
    shift, divisor = (row.view(layout.broadcast) for row in (constants.shift, constants.divisor))
    return torch.addcdiv(shift, x, divisor, out=out)
