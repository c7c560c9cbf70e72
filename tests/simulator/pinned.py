"""Page-locked host memory, from torch's allocator or registered, and the copies that use it."""

import ctypes
import mmap
import weakref

import numpy as np
import torch

from .order import host
from .state import POISON, call_site, is_forked, lock, log_call, state
from .streams import current
from .tensors import Region, point_at, span

_libc = ctypes.CDLL(None)
_blocks = {}  # torch's pinned blocks, by address
counted = {}  # the sizes of those that this test allocated
registered = {}  # sizes by address


class _Block:
    def __init__(self, nbytes):
        self.memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu").numpy()
        self.memory.fill(POISON)
        self.address = self.memory.ctypes.data
        self.size = nbytes
        self.storage_id = None


def empty_like(template):
    """A pinned tensor with the dtype, shape and strides of `template`."""
    # Torch borrows any context there is, and else creates one on this thread's device.
    log_call("pin_memory", None if state.touched else current.index)
    tensor = torch.empty(0, dtype=template.dtype, device="cpu")
    storage = tensor.untyped_storage()
    if nbytes := span(template.shape, template.stride()) * template.element_size():
        block = _Block(nbytes)
        storage = torch.from_numpy(block.memory).untyped_storage()
        block.storage_id = storage._cdata
        weakref.finalize(storage, _free, block).atexit = False
        _blocks[block.address] = block
        counted[block.address] = 1 << (nbytes - 1).bit_length()
        state.pinned_allocations += 1
        state.pinned_peak = max(state.pinned_peak, sum(counted.values()))
    return point_at(tensor, storage, 0, template.shape, template.stride())


def _free(block):
    del _blocks[block.address]
    counted.pop(block.address, None)
    for transfer in list(host.transfers):
        if transfer.block is block and not transfer.tracked:
            transfer.report("was freed (torch does not track copies of an offset alias)")


def _block_at(address):
    blocks = list(_blocks.values())
    return next((block for block in blocks if 0 <= address - block.address < block.size), None)


def _locked_ranges():
    return [(block.address, block.size) for block in list(_blocks.values())] + [*registered.items()]


def is_locked(address, nbytes=1):
    for start, size in _locked_ranges():
        if 0 <= address - start < size:
            if address + nbytes > start + size:
                raise RuntimeError("invalid argument: the copy runs past its page-locked range")
            return True
    return False


def is_pinned(tensor, device=None):
    if is_forked():
        return False
    log_call("is_pinned", passive=True)
    return is_locked(tensor.untyped_storage().data_ptr())


def pin(tensor, device=None):
    return empty_like(tensor).copy_(tensor)  # as on CUDA, this raises for a broadcast view


class Runtime:
    """The part of `torch.cuda.cudart()` that page-locks memory. It returns CUDA's error codes."""

    @staticmethod
    def cudaHostRegister(address, nbytes, flags):
        log_call("cudaHostRegister", current.index)
        if state.fail_registration:
            return 2  # cudaErrorMemoryAllocation
        if nbytes <= 0 or not _is_mapped(address, nbytes):
            return 1  # cudaErrorInvalidValue
        with lock:
            if any(-nbytes < address - start < size for start, size in _locked_ranges()):
                return 712  # cudaErrorHostMemoryAlreadyRegistered
            registered[address] = nbytes
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        log_call("cudaHostUnregister", current.index)
        with lock:
            if address not in registered:
                return 713  # cudaErrorHostMemoryNotRegistered
            nbytes = registered.pop(address)
            for transfer in list(host.transfers):
                if 0 <= transfer.region.address - address < nbytes:
                    transfer.report("was unregistered")
                    transfer.finish()
        return 0


def _is_mapped(address, nbytes):
    start = address - address % mmap.PAGESIZE
    length = ctypes.c_size_t(address + nbytes - start)
    return _libc.msync(ctypes.c_void_p(start), length, 1) == 0  # MS_ASYNC: fails on a hole only


class Transfer:
    """A copy that owns its host bytes until the host learns that it has ended.

    Like a DMA engine it holds an address, not the tensor, and so delays no finalizer.
    """

    def __init__(self, tensor, queue, mark, *, download):
        """`tensor` already holds a download's result, which is hidden here until the end."""
        self.region = Region.of(tensor)
        self.queue = queue
        self.mark = mark
        self.block = _block_at(tensor.data_ptr())
        self.tracked = self.block and (
            tensor.data_ptr() == self.block.address
            or tensor.untyped_storage()._cdata == self.block.storage_id
        )
        self.download = download
        self._site = call_site()
        self._reported = False
        self._data = self.region.bytes.copy(order="K")
        if download:
            self.region.bytes.fill(POISON)
        host.transfers.append(self)

    def report(self, what):
        if not self._reported:
            self._reported = True
            role = "target" if self.download else "source"
            state.races.append(
                f"the pinned {role} of the copy on {self.queue} at {self._site} {what} "
                "before the copy was known to have ended"
            )

    def check(self):
        """Report any change to the bytes, and return whether they still exist."""
        if not _is_mapped(self.region.address, span(self.region.shape, self.region.strides)):
            self.report("was unmapped")
            return False
        if np.any(self.region.bytes != (POISON if self.download else self._data)):
            self.report("was rewritten")
        return True

    def finish(self):
        if self in host.transfers:
            host.transfers.remove(self)
            if self.check() and self.download:
                self.region.bytes[...] = self._data


def settle(tensor, queue, *, writes):
    """Make way for a copy on `queue` that uses the same host bytes as copies still under way."""
    for transfer in list(host.transfers):
        if (writes or transfer.download) and transfer.region.overlaps(Region.of(tensor)):
            if not queue.follows(transfer.queue, transfer.mark.clock[transfer.queue]):
                transfer.report(f"was used by a copy on {queue} at {call_site()}")
            transfer.finish()
