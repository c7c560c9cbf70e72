"""The lazy tensor: a float image that is computed only if something needs its values."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from prefetch.forking import fork_safe_lock
from prefetch.torch_private import COMPILED_CALL, forbid_reading, without_torch_function
from prefetch.vision.context import active
from prefetch.vision.floats.obstacles import Kind, Obstacles, name_of
from prefetch.vision.floats.table import Floats
from prefetch.vision.patching import Function, Route

_UNREADABLE = (
    "Under prefetch.optimize this image is a lazy tensor, which has no memory yet. Use "
    "`image.data` in place of `image` for `to_dlpack`, for `other.data = ...` or for native code."
)

_realizing = fork_safe_lock()  # A dataset's threads may share a tensor, whose class then changes.


class TensorRecording:
    """A session's lazy tensors, and why the current batch's normalization could not move."""

    def __init__(self) -> None:
        self.lazy_tensors: dict[int, weakref.ref[LazyTensor]] = {}
        self.obstacles = Obstacles()
        self.late_copies: list[Any] = []  # images that are not computed yet, and their places
        self.step: Any = None  # the step of a `Compose` that is running
        self.timed_classes: dict[type, Any] = {}  # with the `__call__` that each had of its own
        self.has_compiled_code = self.realizes_kept = self.batch_hides_parts = False

    def realize_all(self, use: str) -> None:
        while self.lazy_tensors:
            realize(self.lazy_tensors.popitem()[1](), use)


def recording() -> TensorRecording:
    """That of the current session. Without one, a throwaway."""
    return TensorRecording() if (session := active.session) is None else session.tensors


def note(kind: Kind, obstacle: str) -> None:
    recording().obstacles.setdefault(kind, obstacle)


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
        if (floats := floats_of(self)) and can_stand_for(kind):
            return lazy(floats, kind, self._memory, self._views)
        return realize(self, "as_subclass").as_subclass(kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _alias(self, "pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        clone = self.clone()
        vars(clone).update(copy.deepcopy(_user_attributes(self), memo))
        return clone

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(realize(self, "repr"))


def can_stand_for(kind: type) -> bool:
    is_torchvisions = kind.__module__.startswith("torchvision.tv_tensors")
    return kind is Tensor or (is_torchvisions and kind.__name__ in ("Image", "Video"))


def lazy(floats: Floats, kind: type = Tensor, memory: Any = None, views: Any = ()) -> Tensor:
    """A new tensor or, given another's `memory`, a view of that."""
    tensor: Any = _blank(floats.shape, floats.dtype).as_subclass(_lazy_class(kind))
    tensor._memory, tensor._views = memory or _Memory(floats), views
    state = recording()
    tensor._registry = state.lazy_tensors
    state.lazy_tensors[id(tensor)] = weakref.ref(tensor)
    return realize(tensor, "torch.compile") if state.has_compiled_code else tensor


def floats_of(value: Any) -> Floats | None:
    """The `Floats` of a tensor that is still lazy. None for anything else."""
    if not isinstance(value, LazyTensor) or value._memory is None or value._real is not None:
        return None
    floats: Any = value._memory.content
    if type(floats) is not Floats:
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
        vars(real).update(_user_attributes(tensor))
        if tensor._registry is not None:
            tensor._registry.pop(id(tensor), None)
        try:
            with without_torch_function():
                torch.utils.swap_tensors(tensor, real)
        except RuntimeError:
            tensor._real = real
            return real
        return tensor


def _user_attributes(tensor: LazyTensor) -> dict[str, Any]:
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
            step, is_normalized = recording().step, floats.is_normalized
            user = "the dataset or collate_fn" if step is None else name_of(step)
            kind, what = (Kind.COMPUTED, "normalized") if is_normalized else (Kind.HINT, "float")
            note(kind, f"{user} uses the {what} image, in `{use}`")
            memory.content = floats.compute()
    return viewed(memory.content, tensor)


def viewed(values: Any, tensor: LazyTensor) -> Tensor:
    for index in tensor._views:
        values = values[index]
    return values


@lru_cache(maxsize=64)
def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The placeholder under a lazy tensor. It takes no memory, and raises if it is ever read."""
    with torch.inference_mode(False):
        blank = torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)
    forbid_reading(blank, _UNREADABLE)
    return blank


@cache
def _lazy_class(kind: type[Tensor]) -> type:
    if kind is Tensor:
        return LazyTensor
    # Torchvision's own `shape` and `ndim` would not ask a tensor that forwards to its real one.
    members = {"_kind": kind, "shape": Tensor.shape, "ndim": Tensor.ndim}
    return _EqualToItsKind(f"Lazy{kind.__name__}", (LazyTensor, kind), members)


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


def _before_compiled_code(original: Function, callback: Any) -> Any:
    """Compute all lazy tensors, now and from now on, as `torch.compile` cannot trace them."""
    if callback is not None:
        recording().has_compiled_code = True
        recording().realize_all("torch.compile")
    return original(callback)


ROUTES = (Route(*COMPILED_CALL, _before_compiled_code),)
