"""What one test sets and what it leaves on record."""

import os
import sys
import threading
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

NAME = "sim"
DEVICE_COUNT = 2
POISON = 0xFF  # NaN in every float type, -1 in every signed one

lock = threading.RLock()
_owner = os.getpid()
_INTERNAL = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)


class Call(NamedTuple):
    name: str
    thread: str


@dataclass
class State:
    eager: bool = False
    real_time: bool = False
    copy_ms: float = 0.0
    fail_registration: bool = False
    pluggable: bool = False

    races: list = field(default_factory=list)
    copies: list = field(default_factory=list)
    syncs: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    passive_calls: list = field(default_factory=list)
    touched: set = field(default_factory=set)
    pinned_peak: int = 0
    pinned_allocations: int = 0


state = State()


def is_forked():
    return os.getpid() != _owner


def log_call(name, index=None, *, passive=False):
    """Note a call into the driver, which on CUDA would create a context on device `index`."""
    if is_forked():
        raise RuntimeError(f"Cannot use the simulated device in a forked subprocess ({name})")
    log = state.passive_calls if passive else state.calls
    log.append(Call(name, threading.current_thread().name))
    if index is not None:
        state.touched.add(index)


def call_site():
    """The innermost line that belongs neither to the simulator nor to torch."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
