"""The side stream, and every wait that makes it safe. Used from the caller's thread only."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from prefetch.batch.leaves import dense_parts
from prefetch.device import device_module, selected
from prefetch.forking import protect_forked_children

COPIES_IN_FLIGHT = 2
STEPS_AHEAD = 2

# The allocator caches memory for each stream, so a new stream for each epoch or loader would
# reserve ever more of it.
_idle: defaultdict[torch.device, list[Any]] = defaultdict(list)
# Keeps what they hold from the cycle collector, which would free it under a running copy.
_all: list["SideStream"] = []


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = device_module(device)
        with selected(device):
            self._stream = self._module.Stream()
        self._copies: deque[tuple[Any, object]] = deque()
        self._steps: deque[Any] = deque()
        self._unguarded: list[Any] = []  # streams that use memory of ours without `record_stream`
        _all.append(self)
        protect_forked_children()

    @classmethod
    def borrow(cls, device: torch.device) -> Self:
        try:
            side: Self = _idle[device].pop()
        except IndexError:
            return cls(device)
        return side

    def give_back(self) -> None:
        _idle[self.device].append(self)

    def callers_stream(self) -> Any:
        return self._module.current_stream(self.device)

    @contextmanager
    def active(self) -> Iterator[None]:
        # With the device selected first, leaving does not open a context on the previous one.
        with selected(self.device), self._module.stream(self._stream):
            for stream in self._unguarded:  # before anything that was freed is allocated again
                self._stream.wait_stream(stream)
            yield

    def wait_for(self, stream: Any, inputs: Iterable[Tensor] = ()) -> None:
        """Order what follows after the work of `stream`, which may still be writing `inputs`."""
        self._stream.wait_stream(stream)
        self._guard_memory(inputs, self._stream)

    def hand_over(self, tensors: Iterable[Tensor], *, are_all: bool = True) -> None:
        """Make all that was issued so far safe to use on the caller's current stream.

        Without `are_all`, the batch may hold further tensors, for as long as the user likes.
        """
        stream = self.callers_stream()
        stream.wait_stream(self._stream)  # or the step would read a batch that has not arrived
        self._guard_memory(tensors, stream)
        if not are_all and stream not in self._unguarded:
            self._unguarded.append(stream)

    def _guard_memory(self, tensors: Iterable[Tensor], user: Any) -> None:
        # Freed memory goes straight back to the stream that allocated it, which would overwrite
        # it while the queued kernels of `user` still read it.
        for tensor in tensors:
            for part in dense_parts(tensor):
                if part.device == self.device:
                    part.record_stream(user)

    def mark(self, stream: Any = None) -> Any:
        """An event after all that is queued on `stream`, by default this one."""
        # A blocking event lets the waiting host sleep, which leaves its core to the workers.
        event = self._module.Event(**({"blocking": True} if self.device.type == "cuda" else {}))
        with selected(self.device):
            event.record(self._stream if stream is None else stream)
        return event

    def hold(self, sources: object) -> None:
        """Keep host memory from being reused until the copies queued so far have ended."""
        self._copies.append((self.mark(), sources))

    def release(self, *, in_flight: int = COPIES_IN_FLIGHT - 1) -> None:
        """Let go of the sources of ended copies, waiting until at most `in_flight` remain."""
        copies = self._copies
        with selected(self.device):
            while copies and (len(copies) > in_flight or copies[0][0].query()):
                # The host is what rewrites a source, and a stream wait would not stop the host.
                copies[0][0].synchronize()
                copies.popleft()

    def limit_run_ahead(self) -> None:
        """Called once a step. Waits for an earlier step, never for the latest ones."""
        # A freed batch is reusable only when the device has passed its step, so a host that runs
        # ahead without limit allocates without limit.
        self._steps.append(self.mark(self.callers_stream()))
        if len(self._steps) > STEPS_AHEAD:
            with selected(self.device):
                self._steps.popleft().synchronize()
