"""The device's kernels: a few for memory, and one that runs every other operator on the CPU."""

import functools
import numbers

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import copies, memory, pinned, sparse
from .generators import default_generators
from .order import host
from .streams import current_stream, index_of
from .tensors import CPU_KERNEL, aten, is_simulated, on_host, point_at, span, tensor_on

_METADATA_ONLY = {"aten::set_", "aten::is_set_to"}
_TAKES_HOST_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def empty_strided(size, stride, *, dtype=None, layout=None, device=None, pin_memory=None):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned")
    dtype = dtype or torch.get_default_dtype()
    storage = memory.allocators[index_of(device)].storage(span(size, stride) * dtype.itemsize)
    return tensor_on(storage, dtype, 0, size, stride)


def empty(size, *, memory_format=None, **options):
    return empty_strided(size, _strides(size, memory_format), **options)


def _strides(size, memory_format):
    return torch.empty(size, device="meta", memory_format=memory_format).stride()


def resize_(tensor, size, *, memory_format=None):
    if list(tensor.shape) == list(size) and memory_format is None:
        return tensor
    strides, offset = _strides(size, memory_format), tensor.storage_offset()
    storage = tensor.untyped_storage()
    nbytes = (offset + span(size, strides)) * tensor.element_size()
    if nbytes > storage.nbytes():
        old, storage = storage, memory.allocators[tensor.device.index].storage(nbytes)
        as_bytes = (torch.uint8, 0, [old.nbytes()], [1])
        copies.copy_(tensor_on(storage, *as_bytes), tensor_on(old, *as_bytes))
    return point_at(tensor, storage, offset, size, strides)


def set_empty(tensor):
    return point_at(tensor, memory.allocators[tensor.device.index].storage(0), 0, [0], [1])


def native_dropout(tensor, p, train):
    """The CPU's kernel takes no generator."""
    keep = 1.0 if train is False else 1 - p
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(keep)
    return tensor * mask * (1 / keep if keep else 0.0), mask


def lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """Torch expects every accelerator to have this, and the CPU has none."""
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def run_on_host(op, *args, **kwargs):
    schema = op._schema
    if op.is_view or schema.name in _METADATA_ONLY:
        return op.redispatch(CPU_KERNEL, *args, **kwargs)
    named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [
        tensor
        for argument in schema.arguments
        if argument.is_write
        for tensor in _tensors(named.get(argument.name))
    ]
    tensors = _tensors(named)
    device = _common_device(op, tensors, written, named.get("device"))
    # An empty output may get resized, which an alias cannot be.
    aliases = {
        id(tensor): on_host(tensor) if tensor.numel() else _empty_on_host(tensor)
        for tensor in filter(is_simulated, tensors)
    }
    on_cpu = tree_map_only(torch.Tensor, lambda tensor: aliases.get(id(tensor), tensor), named)
    if "device" in on_cpu:
        on_cpu["device"] = torch.device("cpu")
    if any(argument.name == "generator" for argument in schema.arguments):
        if named.get("generator") is not None:
            raise RuntimeError(f"Expected a '{device.type}' generator but found a 'cpu' one")
        on_cpu["generator"] = default_generators[device.index]
    result = _overload(op, named)(**on_cpu)

    for tensor in written:
        alias = aliases[id(tensor)]
        layouts = {(t.data_ptr(), t.shape, t.stride()) for t in (alias, tensor)}
        if len(layouts) > 1:
            alias = alias.clone()  # it may lie in the same memory, in another order
            on_host(resize_(tensor, alias.shape)).copy_(alias)
    originals = {id(aliases[id(tensor)]): tensor for tensor in written}

    def to_device(value):
        if id(value) in originals:
            return originals[id(value)]
        if value.layout != torch.strided:
            return value.to(device)
        like = torch.empty_like(value)
        tensor = empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        on_host(tensor).copy_(value)
        written.append(tensor)
        return tensor

    result = tree_map_only(torch.Tensor, to_device, result)
    reads = [t for t in tensors if is_simulated(t) and not any(t is other for other in written)]
    mark = memory.launch(schema.name, current_stream(device).queue, reads, written)
    if _blocks_host(op, named):
        host.synchronize(schema.name, mark)
    return result


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _empty_on_host(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _common_device(op, tensors, written, requested):
    """As on CUDA, only scalars and indices may come from the host."""
    devices = {tensor.device for tensor in written} | {
        tensor.device
        for tensor in tensors
        if is_simulated(tensor) or (tensor.dim() and op._schema.name not in _TAKES_HOST_INDICES)
    }
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}")
    return devices.pop() if devices else torch.device(requested.type, index_of(requested))


def _overload(op, named):
    """The dispatcher unwraps wrapped numbers; they then need the overload that takes a scalar."""
    unwrapped = any(
        isinstance(argument.type, torch.TensorType)
        and isinstance(named.get(argument.name), numbers.Number)
        for argument in op._schema.arguments
    )
    return op.overloadpacket if unwrapped else op


def _blocks_host(op, named):
    if op._schema.name in _TAKES_HOST_INDICES:
        return any(i.is_cpu or i.dtype == torch.bool for i in _tensors(named["indices"]))
    return not _NEEDS_VALUES.isdisjoint(op.tags) and named.get("output_size") is None


def register():
    """Return the libraries, which have to stay alive."""
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in {
        "empty.memory_format": empty,
        "empty_strided": empty_strided,
        "resize_": resize_,
        "set_": set_empty,
        "copy_": copies.copy_,
        "_to_copy": copies.to_copy,
        "record_stream": memory.record_stream,
        "native_dropout": native_dropout,
    }.items():
        kernels.impl(name, kernel, "PrivateUse1")
    # The generic kernels of these would look for a vendor's library, or skip the fallback.
    for op in (aten.convolution, aten._convolution, aten.convolution_backward):
        kernels.impl(op.default, functools.partial(run_on_host, op.default), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_thnn_fused_lstm_cell", lstm_cell, key)
    kernels.impl("is_pinned", pinned.is_pinned, "CPU")
    kernels.impl("_pin_memory", pinned.pin, "CPU")
    fallbacks.fallback(run_on_host, "PrivateUse1")
    sparse.register(kernels)
    return kernels, fallbacks
