"""Device memory: a caching allocator like CUDA's, and the check of every access to it."""

import weakref

import torch

from .order import host
from .state import DEVICE_COUNT, NAME, POISON, call_site, lock, log_call, state
from .streams import current_stream, queues
from .tensors import Region, storage_at

_GRAIN = 512
_in_use = {}  # blocks by address


class Block:
    def __init__(self, size, queue):
        self._memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self.address = self._memory.data_ptr()
        self.size = size
        self.queue = queue  # only this stream gets the block again
        self.lease = 0  # how many storages have lived here
        self.recorded = set()  # the queues that `record_stream` named
        self.guards = []  # where those queues stood when the block was freed
        self.accesses = {}  # (queue, region, writes) -> (tick, lease, description)

    def unordered(self, queue):
        """The accesses that new work on `queue` might run beside."""
        return [item for item in self.accesses.items() if not queue.follows(item[0][0], item[1][0])]

    def forget(self, clock):
        self.accesses = {
            key: value for key, value in self.accesses.items() if clock.get(key[0], 0) < value[0]
        }

    def access(self, queue, region, writes, name):
        description = f"{name} {'writes' if writes else 'reads'} on {queue} at {call_site()}"
        self.forget(host.clock)
        for (_, other_region, wrote), (_, lease, other) in self.unordered(queue):
            if (writes or wrote) and region.overlaps(other_region):
                kind = "unordered access" if lease == self.lease else "freed memory reused early"
                state.races.append(f"{kind}: {description}, but is not ordered after: {other}")
        self.accesses[queue, region, writes] = (queue.tail.clock[queue], self.lease, description)


class Allocator:
    """One device's blocks. They are never split, and never given back."""

    def __init__(self, index):
        self._index = index
        self._free = []
        self._blocks = []
        self.peak = 0

    @property
    def reserved(self):
        return sum(block.size for block in self._blocks)

    @property
    def allocated(self):
        return self.reserved - sum(block.size for block in self._free)

    def storage(self, nbytes):
        device = torch.device(NAME, self._index)
        if nbytes == 0:
            return storage_at(0, 0, device)
        log_call("allocate", self._index)
        with lock:
            block = self._take(-(-nbytes // _GRAIN) * _GRAIN, current_stream(self._index).queue)
            self.peak = max(self.peak, self.allocated)
        block.lease += 1
        Region.flat(block.address, nbytes).bytes.fill(POISON)
        _in_use[block.address] = block
        storage = storage_at(block.address, nbytes, device)
        storage.resizable = lambda: True  # as an allocator's is, and `resize_` does replace it
        weakref.finalize(storage, self._release, block).atexit = False
        return storage

    def _take(self, size, queue):
        fitting = [
            block
            for block in self._free[::-1]
            if block.queue is queue
            and size <= block.size <= 2 * size
            and all(map(host.has_ended, block.guards))
        ]
        if not fitting:
            self._blocks.append(block := Block(size, queue))
            return block
        # The worst choice that CUDA could make: a block that another stream may still be using.
        block = min(fitting, key=lambda block: (not block.unordered(queue), block.size))
        self._free.remove(block)
        for guard in block.guards:
            block.forget(guard.clock)  # the allocator saw these end; the program did not
        return block

    def _release(self, block):
        # The garbage collector can call this anywhere, so it takes no lock.
        del _in_use[block.address]
        block.guards = [queue.tail for queue in block.recorded - {block.queue}]
        block.recorded = set()
        self._free.append(block)


allocators = []


def reset():
    """Start counting from zero. Surviving tensors stay with their old allocators."""
    allocators[:] = map(Allocator, range(DEVICE_COUNT))


def _block_of(tensor):
    return _in_use.get(tensor.untyped_storage().data_ptr())


def record_stream(tensor, stream):
    log_call("record_stream")
    if not state.pluggable and (block := _block_of(tensor)):
        block.recorded.add(queues[stream.stream_id])


def launch(name, queue, reads=(), writes=(), ms=0.0):
    """Queue work that uses these device tensors, and return the mark of its end."""
    log_call(name, queue.index)
    with lock:
        mark = queue.push(ms)
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                if tensor.numel():
                    _block_of(tensor).access(queue, Region.of(tensor), is_write, name)
        return mark


reset()
