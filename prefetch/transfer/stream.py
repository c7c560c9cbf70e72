"""The side stream, and every wait that makes it safe."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from prefetch.batch.leaves import dense_parts
from prefetch.device import device_module, index_getter, selected, stream_getter
from prefetch.forking import protect_forked_children

COPIES_IN_FLIGHT = 2
STEPS_AHEAD = 2

_properties = attrgetter("device", "layout", "is_nested", "is_quantized")

# The allocator caches memory for each stream, so a stream for each loader would reserve ever more
# of it. One with extra waits is filed under the transform that needs them, all others under None.
_idle: defaultdict[tuple[torch.device, Hashable], list["SideStream"]] = defaultdict(list)
# Keeps what they hold from the GC, which would free it under a running copy.
_all: list["SideStream"] = []


class _CudaStream(torch.cuda.Stream):
    """A stream that reuses one event, so that `other.wait_stream(self)` need not create one.

    A later record on the same event does not change a wait that is queued already.
    """

    event: torch.cuda.Event

    def record_event(self, event: Any = None) -> Any:
        event = self.event if event is None else event
        event.record(self)
        return event


class SideStream:
    """Owns a stream, its events, and the host memory that its unfinished copies read.

    It has one borrower at a time, an epoch or a single transfer, and is called from that one's
    thread. `with side:` makes the stream and its device current.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._index = device.index
        self._ordinary = device, torch.strided, False, False  # as `_properties` gives it
        self._module = module = device_module(device)
        self._current_index = index_getter(device)
        self.callers_stream = stream_getter(device)
        with selected(device):
            if device.type == "cuda":
                self._stream: Any = _CudaStream()
                self._stream.event = module.Event()
            else:
                self._stream = module.Stream()
        # A blocking event lets the waiting host sleep, which leaves its core to the workers.
        self._event_options = {"blocking": True} if device.type == "cuda" else {}
        self._spare_events: list[Any] = []
        self._copies: deque[tuple[Any, object]] = deque()
        self._steps: deque[Any] = deque()
        self._unguarded: list[Any] = []  # streams that use memory of ours without `record_stream`
        self._producers: list[Any] = []  # streams whose memory we use without it
        self._allocator = getattr(module, "get_allocator_backend", lambda: "native")
        self._ignores_records = False
        self._borrower: Hashable = None
        self._selection: Any = None
        self.caller: Any = None  # the stream that was current before `with`
        _all.append(self)
        protect_forked_children()

    @classmethod
    def borrow(cls, device: torch.device, borrower: Hashable = None) -> "SideStream":
        """Take an idle stream. It has extra waits only if the same `borrower` has caused them."""
        for key in (borrower, None):
            try:
                side = _idle[device, key].pop()
                break
            except IndexError:
                continue
        else:
            side = cls(device)
        side._borrower = borrower
        # A pluggable allocator, such as RMM's, does nothing for `record_stream`.
        side._ignores_records = side._allocator() not in ("native", "cudaMallocAsync")
        return side

    def give_back(self) -> None:
        _idle[self.device, self._borrower if self._unguarded else None].append(self)

    def __enter__(self) -> Self:
        if self._current_index() != self._index:
            # `set_stream` alone would open a context on the previous device on the way back.
            self._selection = selected(self.device)
            self._selection.__enter__()
        self.caller = self.callers_stream()
        self._module.set_stream(self._stream)
        for stream in self._unguarded:  # before memory that its kernels may read is allocated again
            self._stream.wait_stream(stream)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        while self._producers:  # before they allocate what our kernels may still read
            self._producers.pop().wait_stream(self._stream)
        self._module.set_stream(self.caller)
        if self._selection is not None:
            selection, self._selection = self._selection, None
            selection.__exit__(None, None, None)

    def wait_for(self, stream: Any, inputs: Sequence[Tensor] = ()) -> None:
        """Order what follows after the work of `stream`, which may still be writing `inputs`."""
        self._stream.wait_stream(stream)
        self._guard_memory(inputs, self._stream)
        if self._ignores_records and inputs:
            self._producers.append(stream)

    def hand_over(self, tensors: Iterable[Tensor], *, has_hidden: bool = False) -> None:
        """Make all that was issued so far safe to use on the caller's current stream.

        With `has_hidden`, the batch may hold further tensors, for as long as the user likes.
        """
        stream = self.callers_stream()
        stream.wait_stream(self._stream)  # or the step would read a batch that has not arrived
        self._guard_memory(tensors, stream)
        if (has_hidden or self._ignores_records) and stream not in self._unguarded:
            self._unguarded.append(stream)

    def _guard_memory(self, tensors: Iterable[Tensor], user: Any) -> None:
        # Freed memory goes straight back to the stream that allocated it, which would overwrite
        # it while the queued kernels of `user` still read it.
        for tensor in tensors:
            if type(tensor) is Tensor and _properties(tensor) == self._ordinary:
                tensor.record_stream(user)
                continue
            for part in dense_parts(tensor):
                if part.device == self.device:
                    part.record_stream(user)

    def mark(self, stream: Any = None) -> Any:
        """Record an event after all that is queued on `stream`, by default this one."""
        spare = self._spare_events
        event = spare.pop() if spare else self._module.Event(**self._event_options)
        event.record(self._stream if stream is None else stream)
        return event

    def hold(self, sources: object) -> None:
        """Keep host memory from being reused until the copies queued so far have ended."""
        self._copies.append((self.mark(), sources))

    def release(self, *, in_flight: int = COPIES_IN_FLIGHT - 1) -> None:
        """Wait until at most `in_flight` copies remain, and let go of the others' sources."""
        copies = self._copies
        while len(copies) > in_flight:
            # The host is what rewrites a source, and a stream wait would not stop the host.
            self._wait_on_host(copies[0][0])
            self._spare_events.append(copies.popleft()[0])

    def limit_run_ahead(self) -> None:
        """Wait on the host for the step before the last `STEPS_AHEAD`. Call it once a step."""
        # A freed batch is reusable only when the device has passed its step, so a host that runs
        # ahead without limit allocates without limit.
        steps = self._steps
        steps.append(self.mark(self.callers_stream()))
        if len(steps) > STEPS_AHEAD:
            self._wait_on_host(steps[0])
            self._spare_events.append(steps.popleft())

    def _wait_on_host(self, event: Any) -> None:
        if self._current_index() == self._index:
            event.synchronize()
        else:
            with selected(self.device):  # or the call opens a context on the current device
                event.synchronize()
