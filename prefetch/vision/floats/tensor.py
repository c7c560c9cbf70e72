"""The lazy tensor: a float image that is computed only if something needs its values."""

import copy
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.forking import fork_safe_lock
from prefetch.torch_private import forbid_reading, without_torch_function
from prefetch.vision.context import active, current
from prefetch.vision.floats.inspection import find_observer
from prefetch.vision.floats.obstacles import Kind, Obstacles, name_of
from prefetch.vision.floats.table import Floats
from prefetch.vision.patching import Function
from prefetch.vision.plan import Pixels
from prefetch.vision.plan.jobs import PendingPixels, PlannedPixels

_UNREADABLE = (
    "Under prefetch.optimize this image is a lazy tensor, which has no memory yet. Use "
    "`image.data` in place of `image` for `to_dlpack`, for `other.data = ...` or for native code."
)

COMPILED = "torch.compile"  # an observer, as it cannot trace a lazy tensor

_realizing = fork_safe_lock()  # A dataset's threads may share a tensor, whose class then changes.


class LazyTensors:
    """A session's lazy tensors, and why the current batch's normalization could not move.

    Attributes:
        step: The step of a `Compose` that is running.
        code: What will get this batch's tensors, until `find_observer` has seen it in this epoch.
        observer: What could tell a lazy tensor from a real one. While there is any, none is made.
        late_copies: Images that the pool has yet to compute, and their places in the batch.
    """

    def __init__(self) -> None:
        self.alive: dict[int, weakref.ref[LazyTensor]] = {}
        self.obstacles = Obstacles()
        self.step: object = None
        self.code: list[object] = []
        self.observer: str | None = None
        self.late_copies: list[tuple[Pixels | PendingPixels, Pixels]] = []
        self.realizes_kept = self.batch_hides_parts = self._is_inspected = False

    def begin_epoch(self) -> None:
        """Inspect the code again, as the transform may have changed."""
        self._is_inspected = False

    def begin_batch(self, *code: object) -> None:
        if not self._is_inspected:
            self.code += code

    def end_batch(self) -> None:
        """Make real the tensors that the dataset keeps, or that the batch hides in its objects."""
        if self.realizes_kept or self.batch_hides_parts:
            self.realize_all("keep")
        else:  # A stream may keep them for long, and their files may not last.
            self.compute_pixels()
        self.code, self.batch_hides_parts = [], False
        self.obstacles.clear()

    def inspect(self) -> None:
        code, self.code, self._is_inspected = self.code, [], True
        if self.observer != COMPILED:
            self.observer = find_observer(code)

    def compute_pixels(self, *, only_small: bool = False) -> None:
        """Run the plans of the uint8 tensors, which frees their sources. They stay lazy."""
        planned = []
        for reference in list(self.alive.values()):
            memory = getattr(reference(), "_memory", None)
            if memory is not None and type(floats := memory.content) is Floats:
                planned += [f.pixels for f in floats.frames if type(f.pixels) is PlannedPixels]
        planned = [pixels for pixels in planned if pixels.plan.is_small or not only_small]
        for pixels in planned:
            pixels.queue()
        for pixels in planned:
            with suppress(Exception):  # It raises again where they are used.
                np.asarray(pixels)

    def realize_all(self, use: str) -> None:
        while self.alive:
            if (tensor := self.alive.popitem()[1]()) is not None:
                with suppress(Exception):  # It stays lazy, and raises again where it is used.
                    realize(tensor, use)


def note(kind: Kind, obstacle: str) -> None:
    if active.session is not None:
        active.session.tensors.obstacles.setdefault(kind, obstacle)


@dataclass(slots=True)
class _Memory:
    """What a lazy tensor shares with its views. It holds real values once any has needed them."""

    content: Floats | Tensor


class _EqualToItsKind(type(Tensor)):  # type: ignore[misc]
    """Makes `options[type(image)]` find the entry for the class that a lazy tensor stands for."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._kind

    def __hash__(cls) -> int:
        return hash(cls._kind)


class LazyTensor(Tensor, metaclass=_EqualToItsKind):
    """Stands for a float tensor of class `_kind`, in the code that loads a sample.

    The uses in `operations.py` keep it lazy. At any other, it turns in place into the real tensor.
    """

    _kind: type[Tensor] = Tensor
    _memory: _Memory | None = None  # None if `as_subclass` gave this class to real values
    _views: tuple[Any, ...] = ()  # the indices that lead from the memory to this tensor
    _real: Tensor | None = None  # what it forwards to, if it could not turn into that
    _registry: Any = None
    _record: Any = None  # `operations._record`, which needs this class

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with _realizing:
            if (result := cls._record(func, args, kwargs)) is not NotImplemented:
                return result
        name = getattr(func, "__name__", "a torch function")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
        args, kwargs = _each_lazy(lambda tensor: realize(tensor, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Constructors, such as `torch.tensor(image)`, do not call `__torch_function__`."""
        if func is torch.ops.aten.as_strided.default and args[0]._memory is not None:
            # Native code, such as torch 2.6's `to_dlpack`, has read the strides of the blank.
            raise RuntimeError(_UNREADABLE)
        args, kwargs = _each_lazy(lambda tensor: _values(tensor, "Tensor"), (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        kind = cls._kind if issubclass(cls, LazyTensor) else cls
        with _realizing:
            if (floats := floats_of(self, or_uint8=True)) and can_stand_for(kind):
                return lazy(floats, kind, self._memory, self._views)
        return realize(self, "as_subclass").as_subclass(kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _alias(self, "pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        clone = self.clone()
        vars(clone).update(copy.deepcopy(user_attributes(self), memo))
        return clone

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(realize(self, "repr"))


def can_stand_for(kind: type) -> bool:
    if kind is Tensor:
        return True
    module = sys.modules.get("torchvision.tv_tensors")
    return module is not None and (kind is module.Image or kind is module.Video)


def lazy(
    floats: Floats, kind: type = Tensor, memory: _Memory | None = None, views: tuple[Any, ...] = ()
) -> Tensor:
    """A new tensor or, given another's `memory`, a view of that."""
    pixels, table, _ = floats.frames[0]
    tensor: Any = _blank(floats.outer + pixels.shape, table.dtype).as_subclass(_lazy_class(kind))
    tensor._memory, tensor._views = memory or _Memory(floats), views
    if (session := active.session) is None:
        return tensor
    state = session.tensors
    tensor._registry = state.alive
    state.alive[id(tensor)] = weakref.ref(tensor)
    if state.code:
        state.inspect()
    if state.observer is None:
        return tensor
    note(Kind.COMPUTED, f"{state.observer} could tell a lazy tensor from a real one")
    return realize(tensor, state.observer)


def floats_of(value: object, *, or_uint8: bool = False) -> Floats | None:
    """The `Floats` of a float tensor that is still lazy. None for anything else.

    A uint8 tensor is lazy so that crops reach its decoder, and so that the pool can compute it.
    """
    if not isinstance(value, LazyTensor) or value._memory is None or value._real is not None:
        return None
    floats: Any = value._memory.content
    if type(floats) is not Floats or (floats.frames[0].table.dtype is torch.uint8 and not or_uint8):
        return None
    for index in value._views:
        floats = floats and floats.select(index)
    return floats


def realize(tensor: Any, use: str) -> Any:
    """Compute a lazy tensor, and turn it into the real one in place. `use` names the cause.

    If torch cannot swap it, as when native code refers to it, this returns another object, to
    which the lazy one forwards from then on.
    """
    with _realizing:
        if not isinstance(tensor, LazyTensor):
            return tensor
        real = _alias(tensor, use)
        vars(real).update(user_attributes(tensor))
        if tensor._registry is not None:
            tensor._registry.pop(id(tensor), None)
        try:
            with without_torch_function():
                torch.utils.swap_tensors(tensor, real)
        except RuntimeError:
            tensor._real = real
            return real
        return tensor


def user_attributes(tensor: LazyTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not hasattr(LazyTensor, name)}


def _alias(tensor: LazyTensor, use: str) -> Tensor:
    if tensor._real is not None:
        return tensor._real
    values = _values(tensor, use).detach()
    return values if tensor._kind is Tensor else values.as_subclass(tensor._kind)


def _values(tensor: LazyTensor, use: str) -> Tensor:
    memory = tensor._memory
    if memory is None:
        with without_torch_function():
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
    with _realizing:
        if isinstance(floats := memory.content, Floats):
            if floats.dtype is not torch.uint8:
                _note_use(floats, use)
            memory.content = floats.compute()
    return viewed(memory.content, tensor)


def _note_use(floats: Floats, use: str) -> None:
    step = active.session and active.session.tensors.step
    user = "the dataset or collate_fn" if step is None else name_of(step)
    kind, what = (Kind.COMPUTED, "normalized") if floats.is_normalized else (Kind.HINT, "float")
    note(kind, f"{user} uses the {what} image, in `{use}`")


def viewed(values: Any, tensor: LazyTensor) -> Tensor:
    for index in tensor._views:
        values = values[index]
    return values


@lru_cache(maxsize=64)
def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The placeholder under a lazy tensor. It takes no memory, and raises if it is ever read."""
    with torch.inference_mode(False):
        blank = torch.empty((), dtype=dtype, device="cpu").expand(shape)
    forbid_reading(blank, _UNREADABLE)
    return blank


@cache
def _lazy_class(kind: type[Tensor]) -> type:
    """The class that stands for `kind`, and has its names."""
    members = {"_kind": kind, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    if kind is Tensor:
        return _EqualToItsKind(kind.__name__, (LazyTensor,), members)
    # Torchvision's own `shape` and `ndim` would not ask a tensor that forwards to its real one.
    members |= {"shape": Tensor.shape, "ndim": Tensor.ndim}
    return _EqualToItsKind(kind.__name__, (LazyTensor, kind), members)


def _each_lazy(change: Callable[[LazyTensor], Tensor], value: Any) -> Any:
    if isinstance(value, LazyTensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_lazy(change, item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    items = [_each_lazy(change, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return items if isinstance(value, list) else tuple(items)


def before_compiled_code(original: Function, callback: object) -> Any:
    """Compute all lazy tensors, now and from now on, as `torch.compile` cannot trace them."""
    if callback is not None:
        tensors = current().tensors
        tensors.observer = COMPILED
        tensors.realize_all(COMPILED)
    return original(callback)
