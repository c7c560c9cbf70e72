"""Tensors of any device over raw addresses, through torch's private constructors."""

from typing import NamedTuple

import numpy as np
import torch

from .state import NAME

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class _Shell(torch.Tensor):
    """Only a wrapper subclass can be made on a device index other than 0 without an allocator."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def storage_at(address, nbytes, device):
    return torch._C._construct_storage_from_data_pointer(address, torch.device(device), nbytes)


def point_at(tensor, storage, offset, shape, strides):
    set_ = aten.set_.source_Storage_storage_offset
    set_.redispatch(CPU_KERNEL, tensor, storage, offset, shape, strides)
    return tensor


def tensor_on(storage, dtype, offset, shape, strides):
    shell = torch.Tensor._make_wrapper_subclass(_Shell, (0,), dtype=dtype, device=storage.device)
    return point_at(
        aten.alias.default.redispatch(CPU_KERNEL, shell), storage, offset, shape, strides
    )


def on_host(tensor):
    """A CPU tensor over the same bytes. It does not keep them alive."""
    source = tensor.untyped_storage()
    storage = storage_at(source.data_ptr(), source.nbytes(), "cpu")
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    point_at(alias, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


class Region(NamedTuple):
    """The bytes that a tensor covers."""

    address: int
    shape: tuple
    strides: tuple

    @classmethod
    def of(cls, tensor):
        size = tensor.element_size()
        if tensor.is_contiguous():
            return cls.flat(tensor.data_ptr(), tensor.nbytes)
        strides = (stride * size for stride in tensor.stride())
        return cls(tensor.data_ptr(), (*tensor.shape, size), (*strides, 1))

    @classmethod
    def flat(cls, address, nbytes):
        return cls(address, (nbytes,), (1,))

    @property
    def __array_interface__(self):
        layout = {"shape": self.shape, "strides": self.strides}
        return {"version": 3, "typestr": "|u1", "data": (self.address, False), **layout}

    @property
    def bytes(self):
        return np.asarray(self)

    def overlaps(self, other):
        return np.shares_memory(self.bytes, other.bytes)


def span(shape, strides):
    """The number of elements from the first of a tensor to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
