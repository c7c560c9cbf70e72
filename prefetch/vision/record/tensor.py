"""A normalized image that is computed only if something looks at its values."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from prefetch.torch_private import without_torch_function
from prefetch.vision.obstacles import Kind, name_of
from prefetch.vision.session import current, note_obstacle
from prefetch.vision.tensors import pending as pendings
from prefetch.vision.tensors.pending import Pending

_turning = threading.RLock()  # a dataset's threads may share a tensor, whose class then changes
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_turning.acquire, after_in_parent=_turning.release, after_in_child=_turning.release
    )


class LazyTensor(Tensor):
    """Stands for the float tensor that `_pending` describes, in the code that loads a sample.

    Passing it on, stacking, cloning, erasing a box and casts that change nothing keep it lazy. At
    any other use it turns, in place, into the real tensor of class `_kind`.
    """

    _kind: type[Tensor] = Tensor
    _pending: Pending | None = None  # None if `as_subclass` gave real values this class
    _real: Tensor | None = None  # what it forwards to, if it could not turn into that
    _registry: Any = None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.stack:
            result = _stack(*args, **kwargs)
        elif func in _LAZY and args and (pending := pending_of(args[0])):
            result = _LAZY[func](func, args[0], pending, *args[1:], **kwargs)
        else:
            result = NotImplemented
        if result is not NotImplemented:
            return result
        name = _name_of(func)
        args, kwargs = _each_lazy(lambda tensor: realize(tensor, name), (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Constructors, such as `torch.tensor(image)`, do not call `__torch_function__`."""
        args, kwargs = _each_lazy(lambda tensor: _values(tensor, "Tensor"), (args, kwargs or {}))
        return func(*args, **kwargs)

    def as_subclass(self, cls: Any) -> Any:
        kind = cls._kind if issubclass(cls, LazyTensor) else cls
        if (pending := pending_of(self)) and can_stand_for(kind):
            return lazy(pending, kind)
        return realize(self, "as_subclass").as_subclass(kind)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _alias(self, "pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(realize(self, "repr"))


def can_stand_for(kind: type) -> bool:
    is_torchvisions = kind.__module__.startswith("torchvision.tv_tensors")
    return kind is Tensor or (is_torchvisions and kind.__name__ in ("Image", "Video"))


def lazy(pending: Pending, kind: type[Tensor] = Tensor) -> LazyTensor:
    blank = _blank(pending.shape, pending.normalization.dtype)
    tensor: Any = blank.as_subclass(LazyTensor if kind is Tensor else _lazy_class(kind))
    tensor._pending = pending
    if (session := current()) is not None and session.lazy_tensors is not None:
        tensor._registry = session.lazy_tensors
        tensor._registry[id(tensor)] = tensor
    return tensor


def pending_of(value: Any) -> Pending | None:
    """None for anything but a tensor that is still lazy."""
    pending = value._pending if isinstance(value, LazyTensor) else None
    return pending if pending is not None and pending.is_lazy else None


def realize(tensor: LazyTensor, use: str) -> Tensor:
    """The real tensor: the same object, unless something holds on to its inside."""
    with _turning:  # it is real already if it came up twice among the arguments
        return _turn_real(tensor, use) if isinstance(tensor, LazyTensor) else tensor


def _turn_real(tensor: LazyTensor, use: str) -> Tensor:
    real = _alias(tensor, use)
    attributes = vars(tensor).items()
    vars(real).update((name, value) for name, value in attributes if not hasattr(LazyTensor, name))
    if tensor._registry is not None:
        tensor._registry.pop(id(tensor), None)
    try:
        with without_torch_function():
            torch.utils.swap_tensors(tensor, real)
    except RuntimeError:
        tensor._real = real
        return real
    return tensor


def stack(tensors: Sequence[Any]) -> LazyTensor | None:
    """Along a new first dimension. None unless all are lazy and alike."""
    parts: list[Any] = [pending_of(tensor) for tensor in tensors]
    first = parts[0]
    if None in parts:
        if any(part and not part.normalization.is_scaling for part in parts):
            note_obstacle(
                Kind.COMPUTED, "the images are stacked with others that are floats already"
            )
        return None
    if any(part.shape != first.shape for part in parts):
        return None
    for part in parts:
        if not part.normalization.agrees_with(first.normalization):
            both = f"one image gets {first.normalization}, and another {part.normalization}"
            note_obstacle(Kind.COMPUTED, f"the statistics disagree: {both}")
            return None
    kind = tensors[0]._kind
    if kind is not Tensor:  # torchvision has a setting for what its classes return
        kind = type(torch.stack([_blank((1, 1, 1), torch.float32).as_subclass(kind)]))
    return lazy(pendings.stack(parts), kind)


def _alias(tensor: LazyTensor, use: str) -> Tensor:
    return _values(tensor, use).as_subclass(tensor._kind) if tensor._real is None else tensor._real


def _values(tensor: LazyTensor, use: str) -> Tensor:
    pending = tensor._pending
    if pending is None:
        with without_torch_function():
            place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(*place)
    if pending.is_lazy and (session := current()) is not None:
        is_scaling = pending.normalization.is_scaling
        user = "the dataset or collate_fn" if session.step is None else name_of(session.step)
        what = "the float image" if is_scaling else "the normalized image"
        note_obstacle(Kind.HINT if is_scaling else Kind.COMPUTED, f"{user} uses {what}, in `{use}`")
    return pending.compute()


@lru_cache(maxsize=64)
def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Takes no memory. Native code that reads it past every hook finds NaN, and no raw pixels."""
    with torch.inference_mode(False):
        return torch.full((), math.nan, dtype=dtype, device="cpu").expand(shape)


@cache
def _lazy_class(kind: type[Tensor]) -> type:
    # Torchvision's own `shape` and `ndim` would not ask a tensor that forwards to its real one.
    members = {"_kind": kind, "shape": Tensor.shape, "ndim": Tensor.ndim}
    return type(f"Lazy{kind.__name__}", (LazyTensor, kind), members)


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "a torch function")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _each_lazy(change: Callable[[LazyTensor], Tensor], value: Any) -> Any:
    if isinstance(value, LazyTensor):
        return change(value)
    if isinstance(value, dict):
        return {key: _each_lazy(change, item) for key, item in value.items()}
    if type(value) is slice or not isinstance(value, list | tuple):
        return value
    items = [_each_lazy(change, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return items if isinstance(value, list) else tuple(items)


# The uses that need no values. Each returns NotImplemented for a form that does.


def _stack(tensors: Any, dim: Any = 0, **others: Any) -> Any:
    is_plain = type(dim) is int and dim == 0 and all(value is None for value in others.values())
    stacked = stack(tensors)  # in any case, to note why not
    return stacked if is_plain and stacked is not None else NotImplemented


def _describe(func: Any, tensor: LazyTensor, pending: Pending, *args: Any, **kwargs: Any) -> Any:
    return func(_blank(pending.shape, pending.normalization.dtype), *args, **kwargs)


def _cast(func: Any, tensor: LazyTensor, pending: Pending, *args: Any, **kwargs: Any) -> Any:
    if "memory_format" in kwargs or any(isinstance(arg, LazyTensor) for arg in args):
        return NotImplemented
    probe = _blank((), pending.normalization.dtype).as_subclass(tensor._kind)
    result = func(probe, *args, **kwargs)
    if result is probe:
        return tensor
    is_alias = isinstance(result, Tensor) and result.is_cpu and result.is_set_to(probe)
    return lazy(pending, type(result)) if is_alias else NotImplemented


def _contiguous(func: Any, tensor: LazyTensor, pending: Pending, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or tensor._kind is not Tensor:
        return NotImplemented
    if pending.strides is None:
        return tensor
    pending = pending.copy()
    pending.strides = None
    return lazy(pending)


def _clone(func: Any, tensor: LazyTensor, pending: Pending, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else lazy(pending.copy(), tensor._kind)


def _index(func: Any, tensor: LazyTensor, pending: Pending, index: Any) -> Any:
    length = pending.shape[0]
    is_entry = type(index) is int and len(pending.shape) > 3 and -length <= index < length
    if not is_entry or tensor._kind is not Tensor:
        return NotImplemented
    return lazy(pending.view(index % length))


def _erase(func: Any, tensor: LazyTensor, pending: Pending, index: Any, value: Any) -> Any:
    return None if pending.erase(index, value) else NotImplemented


_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "requires_grad")
_FLAGS = ("is_cpu", "is_cuda", "is_nested", "is_sparse", "is_quantized")
_LAZY: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, name).__get__: _describe for name in _PROPERTIES + _FLAGS},
    **dict.fromkeys((Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__), _describe),
    **dict.fromkeys((Tensor.is_floating_point, torch.is_floating_point, torch.numel), _describe),
    **dict.fromkeys((Tensor.float, Tensor.half, Tensor.to, Tensor.cpu, Tensor.type), _cast),
    **dict.fromkeys((Tensor.clone, torch.clone), _clone),
    Tensor.contiguous: _contiguous,
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _erase,
}
