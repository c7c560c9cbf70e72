"""`torch.sim`, the counterpart of `torch.cuda`."""

from .generators import (
    default_generators,
    get_rng_state,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
)
from .pinned import Runtime as cudart
from .state import DEVICE_COUNT, state
from .state import is_forked as _is_in_bad_fork
from .streams import (
    Event,
    Stream,
    current_device,
    current_stream,
    default_stream,
    device,
    set_device,
    set_stream,
    sleep,
    stream,
    synchronize,
)

__all__ = [
    "Event",
    "Stream",
    "_is_in_bad_fork",
    "cudart",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "get_allocator_backend",
    "get_device_name",
    "get_rng_state",
    "initial_seed",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "set_device",
    "set_rng_state",
    "set_stream",
    "sleep",
    "stream",
    "synchronize",
]


def is_available():
    return True


def is_initialized():
    return bool(state.touched)


def device_count():
    return DEVICE_COUNT


def get_device_name(device=None):
    return "simulated device"


def get_allocator_backend():
    return "pluggable" if state.pluggable else "native"
