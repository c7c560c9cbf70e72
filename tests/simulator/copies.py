"""Copies to, from and between the devices, by CUDA's rules."""

from typing import NamedTuple

import torch

from . import pinned
from .memory import launch
from .order import Mark, host
from .state import lock, state
from .streams import Stream, current_stream
from .tensors import is_simulated, on_host, span


class Copy(NamedTuple):
    direction: str  # "h2d", "d2h" or "d2d"
    nbytes: int
    non_blocking: bool
    pinned: bool  # straight from or to page-locked memory, with no pageable temporary
    stream: Stream
    source: int
    target: int
    mark: Mark


def copy_(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):  # the dispatcher unwraps a wrapped number
        return target.fill_(source)
    if target.numel() == 0:
        source.expand(target.shape)  # raises if the shapes disagree
    elif is_simulated(target) and is_simulated(source):
        _between_devices(target, source, non_blocking)
    else:
        _with_host(target, source, non_blocking)
    return target


def to_copy(source, *, non_blocking=False, pin_memory=None, **options):
    device = options.get("device") or source.device
    target = torch.empty_like(source, **options)
    if device.type == "meta":
        return target
    if device.type == "cpu" and (non_blocking or pin_memory):
        target = pinned.empty_like(target)
    return copy_(target, source, non_blocking)


def _between_devices(target, source, non_blocking):
    stream, peer = current_stream(source.device), current_stream(target.device)
    if peer is not stream:
        stream.queue.wait(peer.queue.tail)
    on_host(target).copy_(on_host(source))
    mark = launch("copy_", stream.queue, [source], [target])
    if peer is not stream:
        peer.queue.wait(mark)
        _log("d2d", target, source, non_blocking, False, stream, mark)


def _with_host(target, source, non_blocking):
    download = is_simulated(source)
    near, far = (target, source) if download else (source, target)
    stream = current_stream(far.device)
    is_direct = not _needs_temporary(near, far) and pinned.is_locked(near.data_ptr(), near.nbytes)
    with lock:
        pinned.settle(near, stream.queue, writes=download)
        if download:
            target.copy_(on_host(source))
            mark = launch("copy to the host", stream.queue, reads=[source])
        else:
            on_host(target).copy_(source)
            mark = launch("copy from the host", stream.queue, writes=[target], ms=state.copy_ms)
        if non_blocking and is_direct:
            pinned.Transfer(near, stream.queue, mark, download=download)
    _log("d2h" if download else "h2d", target, source, non_blocking, is_direct, stream, mark)
    # A pageable source is staged at once, but a pageable target has to be waited for.
    if not non_blocking or (download and not is_direct):
        host.synchronize("copy", mark)


def _needs_temporary(near, far):
    if near.numel() != far.numel():
        return True
    is_dense = span(near.shape, near.stride()) == near.numel()
    same_layout = near.shape == far.shape and all(
        size == 1 or ours == theirs
        for size, ours, theirs in zip(near.shape, near.stride(), far.stride(), strict=True)
    )
    return not (near.is_contiguous() or (is_dense and same_layout and near.dtype == far.dtype))


def _log(direction, target, source, non_blocking, is_pinned, stream, mark):
    nbytes = target.numel() * (target if direction == "d2h" else source).element_size()
    addresses = source.data_ptr(), target.data_ptr()
    state.copies.append(Copy(direction, nbytes, non_blocking, is_pinned, stream, *addresses, mark))
