"""Streams, events, and each thread's current device and stream."""

import contextlib
import threading

import torch

from .order import Queue, host
from .state import DEVICE_COUNT, NAME, log_call

_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1)
queues = {}  # by stream id: an operator gets a plain `torch.Stream` with nothing but the id


class _Current(threading.local):
    def __init__(self):
        self.index = 0
        self.streams = {}


current = _Current()


def index_of(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != NAME:
            raise ValueError(f"Expected a {NAME} device, but got: {device}")
        device = device.index
    if device is None:
        return current.index
    if not 0 <= device < DEVICE_COUNT:
        raise RuntimeError(f"invalid device ordinal {device}")
    return device


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        index = index_of(device)
        log_call("Stream", index)
        return cls._create(index)

    @classmethod
    def _create(cls, index):
        queue = Queue(index)
        queues[queue.id] = queue
        self = super().__new__(
            cls, stream_id=queue.id, device_index=index, device_type=_DEVICE_TYPE
        )
        self.queue = queue
        return self

    def __repr__(self):
        return f"<{self.queue}>"

    def __enter__(self):
        self._context = stream(self)
        self._context.__enter__()
        return self

    def __exit__(self, *error):
        self._context.__exit__(*error)

    def wait_stream(self, other):
        log_call("Stream.wait_stream", self.device_index)
        log_call("Event.record", other.device_index)
        self.queue.wait(other.queue.push())

    def wait_event(self, event):
        event.wait(self)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        log_call("Stream.query", self.device_index)
        return host.query(self.queue.tail)

    def synchronize(self):
        log_call("Stream.synchronize", self.device_index)
        host.synchronize("Stream.synchronize", self.queue.tail)


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.enable_timing = enable_timing
        self.device = None
        self.mark = None  # an event that was never recorded counts as complete

    def record(self, stream=None):
        stream = current_stream() if stream is None else stream
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match {stream.device}")
        log_call("Event.record", stream.device_index)
        self.device = stream.device
        self.mark = stream.queue.push()

    def wait(self, stream=None):
        stream = current_stream() if stream is None else stream
        log_call("Event.wait", stream.device_index)
        if self.mark:
            stream.queue.wait(self.mark)

    def query(self):
        # Torch selects no device for these two, so assume that they open the current one.
        log_call("Event.query", current.index)
        return not self.mark or host.query(self.mark)

    def synchronize(self):
        log_call("Event.synchronize", current.index)
        if self.mark:
            host.synchronize("Event.synchronize", self.mark)

    def elapsed_time(self, end_event):
        log_call("Event.elapsed_time")
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.mark and end_event.mark):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (host.query(self.mark) and host.query(end_event.mark)):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end_event.mark.time - self.mark.time) * 1000


_default_streams = [Stream._create(index) for index in range(DEVICE_COUNT)]


def default_stream(device=None):
    return _default_streams[index_of(device)]


def current_stream(device=None):
    index = index_of(device)
    return current.streams.get(index, _default_streams[index])


def current_device():
    return current.index


def set_device(device):
    index = index_of(device)
    log_call("set_device", index, passive=True)
    current.index = index


def set_stream(stream):
    """Like CUDA's, this also selects the stream's device, and so creates a context there."""
    switches = stream.device_index != current.index
    log_call("set_stream", stream.device_index if switches else None, passive=True)
    current.index = stream.device_index
    current.streams[current.index] = stream


@contextlib.contextmanager
def device(device):
    previous = current.index
    if device is not None and device != -1:
        set_device(device)
    try:
        yield
    finally:
        current.index = previous  # CUDA creates no context on the way back


@contextlib.contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    previous, replaced = current_stream(), current_stream(stream.device)
    set_stream(stream)
    try:
        yield
    finally:
        if replaced.device != previous.device:
            set_stream(replaced)
        set_stream(previous)


def synchronize(device=None):
    index = index_of(device)
    log_call("synchronize", index)
    host.synchronize("synchronize", host.end_of(index))


def sleep(ms):
    """Queue `ms` of virtual work on the current stream."""
    log_call("sleep", current.index)
    current_stream().queue.push(ms)
