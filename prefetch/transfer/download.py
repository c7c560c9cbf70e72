"""Bringing results back to the host."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.custom_to import rebuild
from prefetch.batch.fields import Fields
from prefetch.batch.tree import Node, Tree
from prefetch.device import CPU, has_streams, selected
from prefetch.subclass import like, plain
from prefetch.transfer.copy_plan import CopyPlan, gather, room_for
from prefetch.transfer.stream import SideStream
from prefetch.transfer.upload import reported_types


class Download:
    """A batch on its way to the CPU."""

    def __init__(self, batch: Any, *, overlap: bool) -> None:
        self._tree: Tree | None = Tree(batch)
        Fields(reported=reported_types).locate(self._tree)
        self._overlap = overlap
        self._before = [like(plain(leaf).detach(), leaf) for leaf in self._tree.leaves]
        self._leaves = list(self._before)
        self._copies: list[tuple[torch.device, CopyPlan, list[Tensor], Any]] = []
        self._result = None
        by_device = defaultdict(list)
        for position, leaf in enumerate(self._leaves):
            by_device[leaf.device].append(position)
        for device, positions in by_device.items():
            if has_streams(device):
                self._start(device, positions)
            else:
                for position in positions:
                    self._take_now(position)

    def _take_now(self, position: int) -> None:
        leaf = self._leaves[position]
        # The caller may rewrite a CPU tensor, too, before it asks for the result.
        taken = leaf.clone() if self._overlap and leaf.is_cpu else leaf.to(CPU)
        self._before[position] = self._leaves[position] = taken

    def _start(self, device: torch.device, positions: list[int]) -> None:
        plan = CopyPlan(self._leaves, positions, from_cpu=False)
        plan.send_irregular(self._leaves, CPU)
        # A copy that overlaps needs a snapshot: the next step may overwrite these tensors, as
        # the replay of a CUDA graph does.
        pieces = plan.pieces if self._overlap else plan.packs
        buffer = torch.empty(room_for(pieces), dtype=torch.uint8, device=device)
        gather(pieces, buffer)
        side = SideStream.borrow(device)
        try:
            side.wait_for(side.callers_stream(), [buffer])  # that stream computes the results
            with side:
                self._copies.append((device, plan, plan.send(CPU), side.mark()))
        finally:
            side.give_back()

    def result(self) -> Any:
        """Wait for the copies, and for nothing that was queued after them."""
        if self._tree is not None:
            for device, plan, arrived, ended in self._copies:
                with selected(device):
                    ended.synchronize()  # until then the host memory holds garbage
                if not self._overlap:  # results are often collected, and pinned memory is scarce
                    arrived = [tensor.clone() for tensor in arrived]
                plan.unpack(arrived, self._leaves)
            self._result = rebuild(self._tree, self._before, self._leaves, CPU)[0]
            self._tree, self._before, self._leaves, self._copies = None, [], [], []
        return self._result


def to_cpu_async(batch: Any) -> Download:
    """Start copying `batch`, as it is now, into pinned memory. `.result()` returns it, detached."""
    return Download(batch, overlap=True)


def to_cpu(batch: Any) -> Any:
    """A batch of the same types with its tensors on the CPU, detached and complete."""
    return Download(batch, overlap=False).result()


def to_numpy(batch: Any) -> Any:
    """Like `to_cpu`, with NumPy arrays for tensors. Floats that NumPy lacks become float32."""
    tree = Tree(to_cpu(batch))
    arrays = [_to_array(leaf) for leaf in tree.leaves]

    def convert(node: Node) -> Any:
        if not callable(getattr(type(node.source), "numpy", None)):
            return node.build(arrays)
        # It can hold only tensors, and knows its own NumPy form.
        return node.build([_with_numpy_dtype(leaf) for leaf in tree.leaves]).numpy()

    return tree.build(arrays, convert)


def _with_numpy_dtype(tensor: Tensor) -> Tensor:
    is_exotic = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.half
    return tensor.float() if is_exotic else tensor


def _to_array(tensor: Tensor) -> Any:
    tensor = _with_numpy_dtype(plain(tensor))
    if tensor.is_nested:
        return [row.numpy(force=True) for row in tensor.unbind()]
    return tensor.to_dense().numpy(force=True)
