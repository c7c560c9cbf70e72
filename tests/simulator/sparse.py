"""Sparse tensors. The CPU's kernels serve: they reach the dense components by the dispatcher."""

import functools

import torch

from .streams import current, index_of
from .tensors import aten, is_simulated

# Only those that leave the components' bytes to dense operators, where accesses are checked.
_COMMON = "_nnz clone copy_ dense_dim empty.memory_format empty_like sparse_dim values "
_OPERATORS = {
    "Sparse": _COMMON + "_coalesced_ _indices _sparse_coo_tensor_with_dims _values indices "
    "_sparse_coo_tensor_with_dims_and_tensors copy_sparse_to_sparse_ is_coalesced",
    "SparseCsr": _COMMON + "ccol_indices col_indices crow_indices resize_ resize_as_sparse_ "
    "row_indices",
}


def _run(kernel, op, *args, **kwargs):
    devices = [kwargs.get("device"), *(tensor.device for tensor in filter(is_simulated, args))]
    previous = current.index
    # Components are made on the current device, and C++ cannot set ours.
    current.index = index_of(next(filter(_is_ours, devices), None))
    try:
        return op.redispatch(kernel, *args, **kwargs)
    finally:
        current.index = previous


def _is_ours(device):
    return device is not None and device.type != "cpu"


def _to_dense(tensor, *args, **kwargs):
    return aten._to_dense(tensor.cpu(), *args, **kwargs).to(tensor.device)


def register(library):
    for layout, names in _OPERATORS.items():
        kernel = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, f"{layout}CPU"))
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            library.impl(op, functools.partial(_run, kernel, op), f"{layout}PrivateUse1")
        library.impl("_to_dense", _to_dense, f"{layout}PrivateUse1")
