"""The collate function that runs in the workers in place of the user's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from prefetch.transport.arena import SlotLease
from prefetch.transport.message import Message
from prefetch.transport.stacking import Stacker
from prefetch.transport.writer import Writer


@dataclass(eq=False)
class SharedCollate:
    """Collates into the slots of one set of workers, each of which calls its own copy."""

    __wrapped__: Callable[[Any], Any]
    lease: SlotLease
    keep_layout: bool  # stack samples as they lie in memory; the parent makes them contiguous
    copy_small_fields: bool  # the parent copies them out, as the user gets the slot's memory

    def release(self) -> None:
        """Free the slots for later workers. The parent calls it once nobody reads from these."""
        self.lease.release()

    def __call__(self, samples: Any) -> Any:
        if get_worker_info() is None:
            return self.__wrapped__(samples)
        writer, stacker = self._worker
        writer.begin()
        try:
            batch = stacker.collate(self.__wrapped__, samples)
            message = Message(batch, self.lease.name, writer, stacker, self.copy_small_fields)
            stacker.note_what_was_sent()
            return message
        except BaseException:
            writer.abandon()
            raise
        finally:
            stacker.clear()

    @cached_property
    def _worker(self) -> tuple[Writer, Stacker]:
        worker = get_worker_info()
        assert worker is not None
        # A loader that starts more workers than it said has no slots for the rest.
        slots = self.lease.slots[worker.id] if worker.id < len(self.lease.slots) else []
        writer = Writer(self.lease.file, slots, self.lease.per_worker)
        sends_all = self.keep_layout or self.__wrapped__ is default_collate
        return writer, Stacker(writer, keep_layout=self.keep_layout, sends_all=sends_all)
