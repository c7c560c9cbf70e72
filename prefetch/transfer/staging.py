"""The host's work on a batch: take it apart, and make it safe to copy later."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor

from prefetch.batch.fields import Fields
from prefetch.batch.flat import take_apart
from prefetch.batch.leaves import is_compact, is_dense
from prefetch.batch.tree import Tree
from prefetch.device import CPU, device_module, has_streams
from prefetch.transfer.cloning import clone_tensor, take_or_clone, with_new_tensor_objects
from prefetch.transfer.copy_plan import SMALL_BYTES, CopyPlan, Pack, Single, gather, room_for

_nbytes = attrgetter("nbytes")
_properties = attrgetter("__class__", "layout", "is_nested", "is_cpu")
_ORDINARY = {(Tensor, torch.strided, False, True)}
_ON_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class LockableMemory(Protocol):
    """Host memory that can be page-locked where it is, so that it needs no staging."""

    can_lock: bool

    def holds(self, tensor: Tensor) -> bool: ...

    def lock(self, tensor: Tensor) -> bool: ...

    def stop_locking(self, because: str) -> None: ...

    @property
    def has_locks(self) -> bool: ...

    def unlock_all(self) -> None: ...


@dataclass(slots=True)
class Staged:
    """A batch taken apart, with the plan for its copies. Positions are indices into `leaves`."""

    tree: Tree
    leaves: list[Tensor]
    images: Sequence[int]
    kept: Set[int]
    keeps_layout: bool  # the workers stacked samples in their own memory order
    plan: CopyPlan | None = None
    is_direct: bool = False  # needs no plan: each leaf is copied from where it lies
    ungathered: Sequence[Single | Pack] = ()  # yet to be copied into pinned memory
    in_place: Sequence[Single] = ()  # expected to be pinned or lockable where they lie
    resident: Sequence[int] = ()  # on an accelerator already
    producer: Any = None  # the stream that wrote those

    def send(self, device: torch.device) -> tuple[list[Tensor], int]:
        """Queue the host's copies on the current stream. Returns the leaves and the bytes moved."""
        if self.is_direct:
            arrived = [leaf.to(device, non_blocking=True) for leaf in self.leaves]
            return arrived, sum(map(_nbytes, arrived))
        leaves, plan = self.leaves.copy(), self.plan
        if plan is None:
            return leaves, self._move(leaves, range(len(leaves)), device)
        moved = plan.unpack(plan.send(device), leaves)
        if plan.irregular:
            plan.send_irregular(leaves, device)
        return leaves, moved

    def send_resident(self, leaves: list[Tensor], device: torch.device) -> int:
        """Bring over what lies on another device. The stream must have waited for its producer."""
        return self._move(leaves, self.resident, device)

    def sources(self) -> list[Tensor]:
        """The host memory that the queued copies read."""
        return [piece.source for piece in self.plan.pieces] if self.plan else self.leaves

    def _move(self, leaves: list[Tensor], positions: Iterable[int], device: torch.device) -> int:
        moved = 0
        for position in positions:
            target, tensor = CPU if position in self.kept else device, leaves[position]
            if tensor.device != target:
                if tensor.dtype in _ON_MPS and target.type == "mps":
                    _warn_of_narrowing()
                    tensor = tensor.to(_ON_MPS[tensor.dtype])
                leaves[position] = tensor.to(target)
                moved += tensor.nbytes if is_dense(tensor) else 0
        return moved


@functools.cache
def _warn_of_narrowing() -> None:
    warnings.warn(
        "MPS has no float64, so such fields arrive as float32, and complex128 as complex64. "
        "To keep one as it is, name it in keep_on_cpu.",
        stacklevel=2,
    )


@dataclass(slots=True)
class Stager:
    """Stages the batches of one source. It owns no memory: that comes from `allocate` and `reuse`.

    A reader thread may call `stage`. The other methods call the device, so the loop's thread does.
    """

    device: torch.device
    fields: Fields
    allocate: Callable[[int], Tensor]  # pinned memory
    reuse: Callable[[int], Tensor | None]  # the same, if that needs no call to the device
    must_copy: bool = False  # the source keeps a batch's tensors, and it or `transform` may write
    may_be_pinned: bool = False  # and stays untouched while it is copied
    shared: LockableMemory | None = None
    keeps_layout: bool = False
    _has_streams: bool = field(init=False)
    _found_pageable: set[int] = field(init=False, default_factory=set)  # positions
    _direct_leaves: int | None = field(init=False, default=None)  # if the last batch was all pinned

    def __post_init__(self) -> None:
        self._has_streams = has_streams(self.device)

    def receive(self, batch: Any) -> Any:
        """The batch to `stage`. With `must_copy`, call this first, and drop `batch` in between."""
        if self._has_streams:
            return batch
        return with_new_tensor_objects(batch, self.fields.keeps_arrays)

    def stage(self, batch: Any) -> Staged:
        """Take the batch apart and plan its copies. The source may then reuse its tensors."""
        tree = take_apart(batch, raw=self.fields.keeps_arrays)
        images, kept = self.fields.locate(tree)
        staged = Staged(tree, tree.leaves, images, kept, self.keeps_layout)
        if not self._has_streams:
            if self.must_copy:
                staged.leaves = [take_or_clone(leaf) for leaf in staged.leaves]
            return staged
        if len(tree.leaves) == self._direct_leaves and not kept and not tree.has_custom_to:
            staged.is_direct = _ORDINARY.issuperset(map(_properties, tree.leaves))
            if staged.is_direct:  # the last batch's plan, which `check_pinned` confirms
                return staged
        if self.shared is not None and (tree.hides_parts or tree.has_custom_to):
            # The user could copy from locked memory without blocking, and we would not see it.
            self.shared.stop_locking("the batches hold objects that may keep tensors on the CPU")
        self._plan(staged, self.must_copy and tree.has_custom_to)
        if staged.ungathered:
            buffer = self.reuse(room_for(staged.ungathered))
            if buffer is not None:
                gather(staged.ungathered, buffer)
                staged.ungathered = ()
            elif self.must_copy and not tree.has_custom_to:
                self._plan(staged, clone_all=True)
        return staged

    def _plan(self, staged: Staged, clone_all: bool) -> None:
        """Decide which tensors are copied from where they lie, and which through pinned memory."""
        leaves, kept, shared = staged.leaves, staged.kept, self.shared
        if clone_all:
            leaves[:] = map(clone_tensor, leaves)
        travelling: Sequence[int] = range(len(leaves))
        if kept:
            travelling = [position for position in travelling if position not in kept]
        plan = staged.plan = CopyPlan(leaves, travelling, staged.images)
        if kept or plan.irregular:
            self._plan_others(staged, plan, self.must_copy and not clone_all)
        in_place: list[Single] = []
        ungathered: list[Single | Pack] = [*plan.packs]
        for single in plan.singles:
            source = single.source
            if shared is not None and single.nbytes > SMALL_BYTES and shared.holds(source):
                may_stay = shared.can_lock
            else:  # `is_pinned` is a CUDA call, so the reader goes by the earlier batches
                may_stay = self.may_be_pinned and single.position not in self._found_pageable
            if may_stay and is_compact(source):
                in_place.append(single)
            else:
                ungathered.append(single)
        staged.in_place, staged.ungathered = in_place, ungathered

    def _plan_others(self, staged: Staged, plan: CopyPlan, may_change: bool) -> None:
        """Handle the leaves that stay on the CPU, are on a device already, or that torch moves."""
        leaves, others = staged.leaves, (*staged.kept, *plan.irregular)
        staged.resident = [position for position in others if not leaves[position].is_cpu]
        if staged.resident:
            staged.producer = device_module(self.device).current_stream(self.device)
            plan.irregular = [position for position in plan.irregular if leaves[position].is_cpu]
        for position in others:
            # A field that stays on the CPU must not keep a whole shared buffer busy.
            leaf, shared = leaves[position], self.shared
            if may_change or (shared is not None and is_dense(leaf) and shared.holds(leaf)):
                leaves[position] = clone_tensor(leaf)

    def check_pinned(self, staged: Staged) -> None:
        """Page-lock or confirm what was left in place. The rest joins `staged.ungathered`."""
        if staged.is_direct:
            for leaf in staged.leaves:
                if not (leaf.is_contiguous() and leaf.is_pinned()):
                    staged.is_direct = False
                    self._plan(staged, clone_all=False)
                    break
            else:
                return
        shared = self.shared
        for single in staged.in_place:
            source = single.source
            is_shared = shared is not None and shared.holds(source)
            if not (shared.lock(source) if shared and is_shared else source.is_pinned()):
                self._found_pageable.add(single.position)
                staged.ungathered = [*staged.ungathered, single]
        count = len(staged.leaves)
        is_all_pinned = shared is None and len(staged.in_place) == count and not staged.ungathered
        self._direct_leaves = count if is_all_pinned and self.may_be_pinned else None

    def gather(self, staged: Staged) -> None:
        """Copy what is left into pinned memory, which is allocated if need be."""
        gather(staged.ungathered, self.allocate(room_for(staged.ungathered)))
