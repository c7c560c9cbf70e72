"""The uses of a lazy tensor that need no values: exact arithmetic, casts, views and stacks.

A handler takes the function, the tensor, its floats and the other arguments. It returns what a
plain tensor would, or NotImplemented for a form that needs the values.
"""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from prefetch.torch_private import without_torch_function
from prefetch.vision.floats.obstacles import Kind
from prefetch.vision.floats.table import PLANAR, Floats, Patch
from prefetch.vision.floats.tensor import LazyTensor, floats_of, lazy, note, viewed
from prefetch.vision.patching import Function

_ALL = slice(None)


def _record(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor: Any = args[0] if args else None
    if func in _DESCRIBING and getattr(tensor, "_real", None) is None:
        with without_torch_function():
            return func(*args, **kwargs)
    name = getattr(func, "__name__", "")
    handler = _RECORDED.get(name)
    if handler is None or func not in (getattr(Tensor, name, None), getattr(torch, name, None)):
        return NotImplemented
    if handler is _join and type(tensor) in (list, tuple):
        tensor, args = tensor[0], (None, *args)
    elif handler is _arithmetic and len(args) == 2 and not isinstance(tensor, LazyTensor):
        handler, tensor, args = _reflected, args[1], args[::-1]
    if (floats := floats_of(tensor, or_uint8=True)) is None:
        return NotImplemented
    try:
        result = handler(func, tensor, floats, *args[1:], **kwargs)
    except (TypeError, IndexError):  # Torch knows the form, or has its own error for it.
        return NotImplemented
    if tensor._kind is Tensor or result is NotImplemented or result is None:
        return result
    kind = tensor._kind if name in _KEEP_THE_CLASS else kind_of_result(tensor._kind)
    if type(result) is tuple:
        return tuple(part.as_subclass(kind) for part in result)
    return result if getattr(result, "_kind", type(result)) is kind else result.as_subclass(kind)


def kind_of_result(kind: type[Tensor]) -> type[Tensor]:
    """The class of an operation's result, which torchvision's `set_return_type` decides."""
    return kind if kind is Tensor else type(_probe(kind).view(1))


@cache
def _probe(kind: type[Tensor], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").as_subclass(kind)


def _new(floats: Floats | None) -> Any:
    """A new lazy tensor. It declines an interleaved batch of one, whose strides are ambiguous."""
    if floats is None or (floats.order != PLANAR and 1 in floats.outer):
        return NotImplemented
    return lazy(floats)


def pointwise(
    tensor: Any, floats: Floats, name: Any, constants: Any, function: Function, *, in_place: bool
) -> Any:
    """Record `function(tensor)` in the tensor's table. `derive_table` explains the arguments."""
    if not in_place:
        return _new(floats.map(name, constants, function))
    whole = tensor._memory.content
    # The table serves all of the memory, so it cannot record an edit of a part.
    if (len(whole.frames), whole.shape[-3:]) != (len(floats.frames), floats.shape[-3:]):
        return NotImplemented
    if (result := whole.map(name, constants, function)) is None:
        return NotImplemented
    tensor._memory.content = result
    return tensor


def _arithmetic(func: Any, tensor: Any, floats: Floats, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.keys() <= {"min", "max"}:  # With `alpha`, some loops round once and some twice.
        return NotImplemented
    outer = (None,) * len(floats.outer)  # Constants may have as many dimensions as the tensor.

    def function(values: Tensor) -> Tensor:
        result = func(values[outer], *args, **kwargs)
        return result.view(result.shape[len(outer) :])

    name, constants = (func, len(outer)), (args, kwargs) if kwargs else args
    return pointwise(tensor, floats, name, constants, function, in_place=func.__name__ in _IN_PLACE)


def _reflected(func: Any, tensor: Any, floats: Floats, first: Any, **kwargs: Any) -> Any:
    if kwargs or func.__name__ in _IN_PLACE:
        return NotImplemented
    return _arithmetic(_swapped(func), tensor, floats, first)


@cache
def _swapped(func: Function) -> Function:
    return lambda second, first: func(first, second)


def _cast(func: Any, tensor: Any, floats: Floats, *args: Any, **kwargs: Any) -> Any:
    memory_format = kwargs.get("memory_format", torch.preserve_format)
    is_kept = memory_format is torch.contiguous_format and floats.order == PLANAR
    if not (is_kept or memory_format is torch.preserve_format):
        return NotImplemented
    if func is Tensor.requires_grad_ and (args, kwargs) != ((False,), {}):
        return NotImplemented
    if any(isinstance(arg, LazyTensor) for arg in (*args, *kwargs.values())):
        return NotImplemented
    probe = _probe(Tensor, floats.dtype)
    result = func(probe, *args, **kwargs)
    if result is probe:
        return tensor
    if type(result) is not Tensor or not result.is_cpu:
        return NotImplemented
    dtype = result.dtype
    return pointwise(tensor, floats, "to", dtype, lambda values: values.to(dtype), in_place=False)


def _contiguous(func: Any, tensor: Any, floats: Floats, **kwargs: Any) -> Any:
    if kwargs.get("memory_format", torch.contiguous_format) is not torch.contiguous_format:
        return NotImplemented
    if viewed(tensor._memory.content.empty("meta"), tensor).is_contiguous():
        return tensor
    return lazy(floats._replace(order=PLANAR))


def _clone(func: Any, tensor: Any, floats: Floats, **kwargs: Any) -> Any:
    return NotImplemented if kwargs else _new(floats)


def _full_index(index: Any, shape: tuple[int, ...]) -> tuple[Any, ...] | None:
    """`index` with no dimension left out. None unless it makes a view that keeps C, H and W."""
    parts = list(index) if type(index) is tuple else [index]
    if not all(type(part) in (int, slice) or part is None or part is ... for part in parts):
        return None
    missing = len(shape) - sum(type(part) in (int, slice) for part in parts)
    start = parts.index(...) if ... in parts else len(parts)
    parts[start : start + 1] = [_ALL] * missing
    if missing < 0 or ... in parts or any(type(part) is not slice for part in parts[-3:]):
        return None
    if any(type(part) is slice and part.step is not None and part.step < 1 for part in parts):
        return None
    return tuple(_frozen(part) if type(part) is slice else part for part in parts)


def _frozen(part: slice) -> slice:
    """The slice with int bounds. One may have been a tensor, which the user could change later."""
    ends = part.start, part.stop, part.step
    return slice(*(None if end is None else operator.index(end) for end in ends))


def _view(func: Any, tensor: Any, floats: Floats, index: Any) -> Any:
    index = _full_index(index, floats.shape)
    part = index and floats.select(index)
    return lazy(part, Tensor, tensor._memory, (*tensor._views, index)) if part else NotImplemented


def _dims(dims: Any, count: int) -> list[int] | None:
    """`dims` as non-negative ints. None if torch would refuse them, or they are not plain ints."""
    dims = dims if type(dims) in (list, tuple) else [dims]
    found = [dim % count for dim in dims if type(dim) is int and -count <= dim < count]
    return found if len(set(found)) == len(dims) else None


def _unsqueeze(func: Any, tensor: Any, floats: Floats, dim: Any) -> Any:
    dims = _dims(dim, len(floats.shape) + 1)
    return _view(func, tensor, floats, (*[_ALL] * dims[0], None)) if dims else NotImplemented


def _squeeze(func: Any, tensor: Any, floats: Floats, dim: Any = None, *others: Any) -> Any:
    shape = floats.shape
    if others or (dims := range(len(shape)) if dim is None else _dims(dim, len(shape))) is None:
        return NotImplemented
    index = tuple(0 if size == 1 and at in dims else _ALL for at, size in enumerate(shape))
    return _view(func, tensor, floats, index)


def _unbind(func: Any, tensor: Any, floats: Floats, dim: Any = 0) -> Any:
    if dim != 0 or not floats.outer:
        return NotImplemented
    return tuple(_view(func, tensor, floats, index) for index in range(floats.outer[0]))


def _flip(func: Any, tensor: Any, floats: Floats, *given: Any, dims: Any = None) -> Any:
    count = len(floats.shape)
    dims = _dims(given[0] if len(given) == 1 else given or dims, count)
    index = dims and tuple(slice(None, None, -1) if at in dims else _ALL for at in range(count))
    return _new(floats.select(index)) if index else NotImplemented


def _erase(func: Any, tensor: Any, floats: Floats, index: Any, value: Any) -> Any:
    box, whole = _full_index(index, floats.shape), tensor._memory.content
    if floats.dtype is torch.uint8:  # A cast would have to apply to the patches too.
        return NotImplemented
    if box is None or len(box) != 3 or len(whole.frames) != 1 or whole.shape[-3:] != floats.shape:
        return NotImplemented
    is_tensor = type(value) is Tensor and value.is_cpu and not value.requires_grad
    if not is_tensor and type(value) not in (int, float):
        return NotImplemented
    frame, shape = whole.frames[0], value.shape if is_tensor else ()
    sizes = zip(reversed(shape), reversed(frame.pixels[box].shape), strict=False)
    if len(shape) > 3 or any(size not in (1, room) for size, room in sizes):
        return NotImplemented
    values = torch.empty(shape, dtype=floats.dtype, device="cpu")
    values[...] = value
    frame = frame._replace(patches=(*frame.patches, Patch(box, values)))
    tensor._memory.content = whole._replace(frames=[frame])
    return None


def _join(func: Any, tensor: Any, floats: Floats, tensors: Any, dim: Any = 0, **others: Any) -> Any:
    joined = stack(tensors)  # in any case, to note why not
    if joined is None or dim != 0 or any(value is not None for value in others.values()):
        return NotImplemented
    if floats.outer and floats.order != PLANAR:  # Torch may keep their memory format.
        return NotImplemented
    if any(part._kind is not tensor._kind for part in tensors):
        return NotImplemented
    if func is torch.stack:
        return lazy(joined)
    if not floats.outer:
        return NotImplemented
    return lazy(joined._replace(outer=(len(tensors) * floats.outer[0], *floats.outer[1:])))


def stack(tensors: Sequence[Any]) -> Floats | None:
    """Stack along a new first dimension. None unless all are lazy, with one shape and dtype."""
    parts: list[Any] = [floats_of(tensor, or_uint8=True) for tensor in tensors]
    if None in parts:
        if any(part and part.is_normalized for part in parts):
            note(Kind.COMPUTED, "the images are stacked with others that are floats already")
        return None
    frames = [frame for part in parts for frame in part.frames]
    forms = {(frame.pixels.shape, frame.table.dtype) for frame in frames}
    if len(forms) > 1 or len({part.outer for part in parts}) > 1:
        return None
    return Floats(frames, (len(parts), *parts[0].outer))


# IEEE 754 defines the result of each of these exactly, so it cannot depend on the image's size.
_EXACT = "add sub mul div true_divide neg abs clamp clip clamp_min clamp_max"
_IN_PLACE = {f"{name}_" for name in _EXACT.split()}
_KEEP_THE_CLASS = ("clone", "to", "requires_grad_")
_PROPERTIES = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_nested is_sparse"
_DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(torch.numel, torch.is_floating_point),
}
# By name, as libraries for other accelerators replace methods such as `Tensor.to`.
_RECORDED: dict[str, Function] = {
    **dict.fromkeys([*_EXACT.split(), *_IN_PLACE, "__rsub__"], _arithmetic),
    **dict.fromkeys(("to", "type", "cpu", "requires_grad_"), _cast),
    **dict.fromkeys(("float", "double", "half", "bfloat16"), _cast),
    "clone": _clone,
    "contiguous": _contiguous,
    "__getitem__": _view,
    "__setitem__": _erase,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "unbind": _unbind,
    "flip": _flip,
    "stack": _join,
    "cat": _join,
}

LazyTensor._record = staticmethod(_record)
