"""Choosing a device, and reaching its streams."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from prefetch.torch_private import cuda_index_getter, cuda_stream_handle_getter, has_cuda_context

DeviceLike = torch.device | str | int | None

CPU = torch.device("cpu")

_available: set[torch.device] = set()  # with their indices


def get_device() -> torch.device:
    """The first available of cuda, npu, xpu, mps and cpu.

    Its index is the current device if the program has chosen one, else `LOCAL_RANK`'s, else 0.
    """
    kind = next((kind for kind in ("cuda", "npu", "xpu", "mps") if _count(kind)), "cpu")
    return resolve_device(kind)


def resolve_device(device: DeviceLike) -> torch.device:
    """An available device with its index, as the tensors on it report it."""
    if device is None:
        return get_device()
    if type(device) is torch.device and device in _available:
        return device
    if isinstance(device, int) and not isinstance(device, bool):
        kind = get_device().type
        device = f"{'cuda' if kind == 'cpu' else kind}:{device}"
    wanted = parse_device(device)
    if wanted.type == "cpu":
        return CPU
    count = _count(wanted.type)
    if not count:
        raise ValueError(
            f"device='{wanted}' is not available: torch finds no {wanted.type} device. "
            "Pass 'cpu', or None for the best there is."
        )
    index = _default_index(wanted.type, count) if wanted.index is None else wanted.index
    if index >= count:
        raise ValueError(
            f"device='{wanted.type}:{index}' is not available: torch finds {count} {wanted.type} "
            f"device(s). Pass an index below {count}, or start fewer processes on this machine."
        )
    _available.add(resolved := torch.device(wanted.type, index))
    return resolved


def parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device={device!r} is not a device. Pass one such as 'cuda', 'cuda:1' or 'cpu', "
            "or leave it out."
        ) from error


def has_streams(device: torch.device) -> bool:
    """Whether the device can run copies on a side stream."""
    return device.type not in ("cpu", "mps")


def device_module(device: torch.device) -> Any:
    """`torch.cuda`, or its counterpart for another kind of device."""
    return torch.get_device_module(device.type)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` current. Even querying an event may open a context on the current one."""
    context: AbstractContextManager[Any] = device_module(device).device(device.index)
    return context


def index_getter(device: torch.device) -> Callable[[], int]:
    """A quick `current_device` for that kind of device, which must have been initialized."""
    return cuda_index_getter() if device.type == "cuda" else device_module(device).current_device


def stream_getter(device: torch.device) -> Callable[[], Any]:
    """A quick `current_stream(device)`. Torch's own makes a new object in every call."""
    module, index = device_module(device), device.index
    if device.type != "cuda":
        return lambda: module.current_stream(index)
    handle_on = cuda_stream_handle_getter()
    last: tuple[int | None, Any] = None, None

    def current_stream() -> Any:
        nonlocal last
        handle, known = handle_on(index), last
        if handle != known[0]:
            last = known = handle, module.current_stream(index)
        return known[1]

    return current_stream


def rank_and_world_size() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _count(kind: str) -> int:
    module = getattr(torch, kind, None)
    available = getattr(module, "is_available", None)
    return module.device_count() if module and available and available() else 0


def _default_index(kind: str, count: int) -> int:
    if count == 1:  # also where a launcher shows each rank only its own device
        return 0
    module = getattr(torch, kind)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if not getattr(module, "is_initialized", lambda: True)():
        return local_rank
    current: int = module.current_device()
    if current or (kind == "cuda" and _uses_only_first_gpu(count)):
        return current
    return local_rank


def _uses_only_first_gpu(count: int) -> bool:
    """Whether only GPU 0 has a context, which tells a chosen device 0 from the default one."""
    return [index for index in range(count) if has_cuda_context(index)] == [0]
