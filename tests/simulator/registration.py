"""Registers the device, and patches in what torch has no Python hook for."""

import functools
import operator

import torch
import torch.utils._device
import torch.utils.backend_registration

from . import module, operators, pinned
from .state import NAME
from .streams import current

_HOOKS = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._construct_storage_from_data_pointer",
    "Tensor._make_wrapper_subclass",
)
_FACTORIES = (
    "empty",
    "empty_like",
    "empty_strided",
    "zeros",
    "ones",
    "full",
    "tensor",
    "as_tensor",
)


def missing_hook():
    """The name of a private function that this torch lacks, if there is one."""
    for name in _HOOKS:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            return f"torch.{name}"
    return None


@functools.cache
def install():
    """Once per process and for good: `torch.accelerator` is this device from here on."""
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, module)
    # The engine's own threads would not see the caller's stream, and know only one device.
    torch.autograd.set_multithreading_enabled(False)
    _patch_accelerator()
    _patch_factories()
    _patch_storage()
    torch.Tensor.to = _with_index(torch.Tensor.to)
    return operators.register()


def _patch_accelerator():
    torch.accelerator.current_device_index = module.current_device
    torch.accelerator.set_device_index = module.set_device
    torch.accelerator.device_index = module.device
    for name in ("current_stream", "set_stream", "synchronize"):
        setattr(torch.accelerator, name, getattr(module, name))


def _patch_factories():
    torch.utils._device._device_constructors()  # cached now, `with torch.device()` still works
    for name in _FACTORIES:
        factory = _with_index(_with_pinning(getattr(torch, name)))
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
        setattr(torch, name, factory)


def _with_pinning(factory):
    @functools.wraps(factory)
    def create(*args, **kwargs):
        if not kwargs.get("pin_memory"):
            return factory(*args, **kwargs)
        tensor = factory(*args, **kwargs | {"pin_memory": False})
        if not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        result = pinned.empty_like(tensor)
        if not factory.__name__.startswith("empty"):
            result.copy_(tensor.detach())
        return result.requires_grad_(tensor.requires_grad)

    return create


def _with_index(function):
    """C++ takes a bare "sim" for index 0, whatever the current device is."""

    def resolve(value):
        is_bare = isinstance(value, str | torch.device) and str(value) == NAME
        return torch.device(NAME, current.index) if is_bare else value

    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*map(resolve, args), **{key: resolve(v) for key, v in kwargs.items()})

    return call


def _patch_storage():
    """`torch.load` and `deepcopy` would ask C++ for an allocator, and the device has none."""
    clone = torch.UntypedStorage.clone

    def copy_to(storage, device):
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return data.to(device, copy=True).untyped_storage()

    def restore(storage, location):
        return copy_to(storage, location) if location.startswith(NAME) else None

    torch.serialization.register_package(0, lambda storage: None, restore)
    torch.UntypedStorage.clone = lambda self: (
        copy_to(self, self.device) if self.device.type == NAME else clone(self)
    )
