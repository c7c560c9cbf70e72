"""Every use of a private interface of torch, but for the DataLoader's. None has a public one."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor

# Every call of a compiled function begins here. Should it go, such a call raises for a lazy tensor.
COMPILED_CALL = "torch._dynamo.eval_frame", "_callback_from_stance"


def without_torch_function() -> Any:
    """A context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def forbid_reading(tensor: Tensor, message: str) -> None:
    """Make every access to the tensor's memory raise a `RuntimeError`, also from native code."""
    torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)


def write_count(tensor: Tensor) -> int:
    """The version counter, which goes up with each in-place write."""
    return tensor._version


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values. The public accessors refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def cuda_stream_handle_getter() -> Callable[[int], int]:
    """A function that gives a device's current `cudaStream_t`, without making a `Stream`."""
    return torch._C._cuda_getCurrentRawStream


def cuda_index_getter() -> Callable[[], int]:
    """`torch.cuda.current_device` without its check that CUDA is initialized."""
    return torch._C._cuda_getDevice


def has_cuda_context(index: int) -> bool:
    return bool(vars(torch._C)["_cuda_hasPrimaryContext"](index))


def empty_pinned_cache() -> None:
    """Free torch's cached pinned memory. Older releases have no public function for it."""
    private = getattr(torch._C, "_host_emptyCache", lambda: None)
    getattr(torch.accelerator, "empty_host_cache", private)()


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo, which is slow."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def mark_generator(generator: torch.Generator) -> None:
    """Change a CPU generator's state, but none of the numbers that it will give.

    The Mersenne Twister keeps 19,937 bits in 624 words. The lower 31 bits of the first word are
    left over, and this counts in them.
    """
    state = generator.get_state()
    if len(state) != 5056:  # an unknown layout
        torch.rand((), generator=generator, device="cpu")
        return
    words, spare = state.numpy().view("int64"), (1 << 31) - 1
    words[3] = words[3] & ~spare | (words[3] + 1) & spare  # after the seed and the position
    generator.set_state(state)


def generator_address(generator: torch.Generator) -> int:
    """That of its C++ object."""
    return int(cast(Any, generator)._cdata)


def other_users(tensor: Tensor) -> int:
    """How many references there are to the tensor's storage, besides its own."""
    return _references(tensor) - _references_when_alone()


def _references(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(vars(torch._C)["_storage_Use_Count"](storage._cdata)) + sys.getrefcount(storage)


@cache
def _references_when_alone() -> int:
    return _references(torch.empty(1, device="cpu"))


def shared_bytes(count: int) -> Tensor:
    """New shared memory. `share_memory_` would copy on OpenMP's threads, and hang after a fork."""
    new_storage: Any = torch.UntypedStorage._new_shared
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(new_storage(count))
