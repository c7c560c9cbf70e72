"""The tensors and arrays at the ends of a batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.subclass import is_metadata_subclass
from prefetch.torch_private import coo_parts

_STRIDED = torch.strided


def is_numeric(array: np.ndarray[Any, Any]) -> bool:
    """Whether a tensor can hold all that the array does."""
    is_extended = array.dtype.char in "gG"
    return array.dtype.kind in "biufc" and not is_extended and not np.ma.isMaskedArray(array)


def from_array(array: np.ndarray[Any, Any]) -> Tensor:
    # Torch takes only writable memory, in native byte order, with whole forward strides.
    fits = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if not fits or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    # NumPy has two 64-bit integer types of each sign, and torch knows them only by one name.
    return torch.from_numpy(array.view(array.dtype.str, np.ndarray))


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is only strided numbers, so that copying those copies all of it."""
    cls = type(tensor)
    return (
        (cls is Tensor or is_metadata_subclass(cls))
        and tensor.layout is _STRIDED
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def compact_strides(tensor: Tensor) -> tuple[int, ...]:
    """Strides in the tensor's own memory order, without gaps or overlap."""
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def is_compact(tensor: Tensor) -> bool:
    """Whether the `nbytes` from its first element on are exactly its values."""
    if tensor.is_conj() or tensor.is_neg():  # a flag, which the memory does not show
        return False
    return tensor.is_contiguous() or compact_strides(tensor) == tensor.stride()


def dense_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Plain tensors that together cover every storage of `tensor`."""
    layout = tensor.layout
    if type(tensor) is not Tensor and hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):  # DTensor also lists its mesh
                yield from dense_parts(inner)
    elif layout is torch.sparse_coo:
        yield from coo_parts(tensor)
    elif layout in (torch.sparse_csr, torch.sparse_bsr):
        yield from (tensor.crow_indices(), tensor.col_indices(), tensor.values())
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        yield from (tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    elif tensor.is_nested or tensor.is_quantized:
        yield torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    else:
        yield tensor
