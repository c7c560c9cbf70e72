"""Replaces torch's CUDA kernels with its CPU kernels, run on the same memory."""

import contextlib
import ctypes
import threading
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# These launch no kernel, so torch's own CUDA code runs.
_KEPT = {
    *("empty", "empty_strided", "set_", "resize_", "is_set_to", "record_stream", "copy_"),
    *("_local_scalar_dense", "is_pinned", "_pin_memory", "_efficientzerotensor"),
}
# These have no CUDA kernel of their own, but choose a backend by the device.
_COMPOSITE = ("aten::convolution", "aten::convolution_backward")
_PRODUCTS_PER_MS = 1e10

_driver = ctypes.CDLL("libcuda.so.1")
_library = torch.library.Library("aten", "IMPL")
_rng_lock = threading.RLock()


def install():
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is overridden
        real_copy = torch.library.get_kernel("aten::copy_", "CUDA")
        _library.impl("copy_", _copy_through(real_copy), "CUDA", with_keyset=True)
        for op in _operators():
            _library.impl(op, _on_cpu(op), "CUDA")
    torch.cuda._sleep = lambda cycles: _log_launch(None)
    torch.backends.cudnn.enabled = False
    for attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)


def install_without_values():
    """Torch's own kernels launch and do nothing, but cuBLAS does not start."""

    def mm(a, b):
        _log_launch(a.device)
        _driver.dry_skip_ms(ctypes.c_double(a.numel() * b.shape[1] / _PRODUCTS_PER_MS))
        return a.new_empty(len(a), b.shape[1])

    with warnings.catch_warnings(action="ignore"):
        _library.impl("mm", mm, "CUDA")


def _operators():
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or packet in _KEPT:
            continue
        if name in _COMPOSITE or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view:
                yield op


def _on_cpu(op):
    """A CUDA kernel for `op` that calls its CPU kernel."""
    schema = op._schema
    names = [a.name for a in schema.arguments]
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    outs = [a.name for a in schema.arguments if a.is_out]
    returns_arguments = any(result.alias_info for result in schema.returns)
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def kernel(*args, **kwargs):
        named = dict(zip(names, args, strict=False)) | kwargs
        device = _common_device(op, named)
        host_args, host_kwargs = tree_map(_host_alias, (args, kwargs))
        # An alias cannot be resized, so an empty `out=` is filled afterwards.
        unsized = [n for n in outs if isinstance(named[n], torch.Tensor) and not named[n].numel()]
        host_kwargs |= {n: torch.empty(0, dtype=named[n].dtype, device="cpu") for n in unsized}
        with _cuda_rng(named.get("generator"), device) if is_random else contextlib.nullcontext():
            result = op(*host_args, **host_kwargs)
        _log_launch(device)
        for name in unsized:
            _host_alias(named[name].resize_(host_kwargs[name].shape)).copy_(host_kwargs[name])
        if returns_arguments:
            return named[written[0]] if len(schema.returns) == 1 else tuple(map(named.get, written))
        return tree_map_only(torch.Tensor, lambda tensor: _device_copy(tensor, device), result)

    return kernel


def _common_device(op, named):
    """As on a GPU, only scalars and indices may stay on the CPU."""
    tensors = [t for t in tree_leaves(named) if isinstance(t, torch.Tensor)]
    takes_indices = "index" in op.name()
    devices = {t.device for t in tensors if t.is_cuda or (t.dim() and not takes_indices)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}: {devices}")
    device = devices.pop() if devices else named["device"]
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _host_alias(value):
    """The same memory as a CPU tensor."""
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None  # _cuda_rng seeds the default one from it
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=value.dtype, device="cpu")
    return alias.set_(memory, value.storage_offset(), value.shape, value.stride())


def _device_copy(tensor, device):
    copy = torch.empty_like(tensor, device=device)
    _host_alias(copy).copy_(tensor)
    return copy


def _log_launch(device):
    with torch.cuda.device(device):
        _driver.dry_launch(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


@contextlib.contextmanager
def _cuda_rng(generator, device):
    """Makes the CPU's draws depend on the CUDA generator's seed and offset, and advances that."""
    generator = generator or torch.cuda.default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    with _rng_lock:
        saved, offset = torch.get_rng_state(), generator.get_offset()
        torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
        generator.set_offset(offset + 4)
        try:
            yield
        finally:
            torch.set_rng_state(saved)


def _copy_through(real):
    """Torch's own `copy_` where that is one memcpy. Otherwise the same temporaries as it makes."""

    def copy(keys, target, source, non_blocking=False):
        if source.is_meta or target.is_meta or _is_memcpy(target, source):
            return real.call_boxed(keys, target, source, non_blocking)
        if target.device != source.device:
            near = torch.empty_like(target, device=source.device).copy_(source)
            far = torch.empty_like(near, device=target.device)
            source = real.call_boxed(keys, far, near, non_blocking and target.is_cuda)
        _host_alias(target).copy_(_host_alias(source))
        if target.is_cuda:
            _log_launch(target.device)
        return target

    return copy


def _is_memcpy(a, b):
    dense = a.is_contiguous() or torch.empty_like(a, device="meta").stride() == a.stride()
    alike = a.stride() == b.stride() or (a.is_contiguous() and b.is_contiguous())
    return a.dtype == b.dtype and a.shape == b.shape and dense and alike
