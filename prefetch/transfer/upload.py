"""Moving one batch to a device, outside a loader."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.custom_to import rebuild
from prefetch.batch.fields import FieldNames, Fields
from prefetch.device import DeviceLike, has_streams, resolve_device, selected
from prefetch.transfer.staging import Stager
from prefetch.transfer.stream import SideStream

reported_types: set[str] = set()


def to_device(batch: Any, device: DeviceLike = None, *, keep_on_cpu: FieldNames = ()) -> Any:
    """A batch of the same types with its tensors on `device`.

    The copies are queued on the current stream, from pinned memory, and the host does not wait.
    The source may be rewritten as soon as this returns.
    """
    target = resolve_device(device)
    if not has_streams(target):
        return _move(batch, target, keep_on_cpu)[0]
    with selected(target):
        return _move(batch, target, keep_on_cpu)[0]


def scatter(batches: Sequence[Any], devices: Sequence[DeviceLike]) -> list[Any]:
    """Send `batches[i]` to `devices[i]`, each on a side stream, ready for its current stream."""
    for name, given in (("batches", batches), ("devices", devices)):
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise TypeError(f"scatter takes a list of {name}, not a {type(given).__name__}.")
    if len(batches) != len(devices):
        raise ValueError(
            f"scatter got {len(batches)} batches for {len(devices)} devices. Pass one for each."
        )
    targets = [resolve_device(device) for device in devices]
    return [
        _move_on_side_stream(batch, target) if has_streams(target) else to_device(batch, target)
        for batch, target in zip(batches, targets, strict=True)
    ]


def _move_on_side_stream(batch: Any, device: torch.device) -> Any:
    """Move the batch on a side stream, and make it ready for the device's current stream."""
    side = SideStream.borrow(device)
    try:
        side.limit_run_ahead()
        # Inputs need no wait: torch copies from another device on that one's current stream.
        with side:
            moved, tensors = _move(batch, device, ())
        side.hand_over(tensors)
        return moved
    finally:
        side.give_back()


def _move(batch: Any, device: torch.device, keep_on_cpu: FieldNames) -> tuple[Any, list[Tensor]]:
    is_usual = type(keep_on_cpu) is tuple and not keep_on_cpu
    staged = (_usual_stager(device) if is_usual else _stager(device, keep_on_cpu)).stage(batch)
    leaves, _ = staged.send(device)
    if staged.resident:
        staged.send_resident(leaves, device)
    return rebuild(staged.tree, staged.leaves, leaves, device)


def _stager(device: torch.device, keep_on_cpu: FieldNames = ()) -> Stager:
    fields = Fields(keep_on_cpu=keep_on_cpu, reported=reported_types)
    return Stager(device, fields, allocate=_pinned, reuse=_pinned)


_usual_stager = functools.cache(_stager)


def _pinned(nbytes: int) -> Tensor:
    # Torch's own pinned allocator knows when the copies from a freed block have ended.
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
