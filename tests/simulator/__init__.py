"""A device type "sim", indices 0 and 1, on which any access that CUDA leaves unordered is a race.

Run its tests with `pytest --simulated`. `torch.sim` is used like `torch.cuda`; it also has
`sleep(ms)`, which queues virtual work on the current stream. No speed figure may come from it.

The `sim` fixture
-----------------
Races are recorded, never raised, and fail the test at teardown.

    races                         their descriptions, with the lines of both accesses
    with expect_race(match=""):   fails unless a race containing `match` occurs; clears them
    reset()                       start afresh, say for a new example; fails on races so far
    clear_logs()                  empty `copies`, `syncs`, `calls` and `passive_calls`

    allocated(device=0)           bytes in live tensors, in blocks of a multiple of 512
    peak(device=0)                the most that `allocated` has been
    reserved(device=0)            live and cached bytes; never falls, so it is its own peak
    pinned_bytes, pinned_peak     torch's live pinned blocks, each rounded up to a power of two
    pinned_allocations            how many were made
    registered                    {address: nbytes} of `cudaHostRegister`

    copies                        Copy(direction, nbytes, non_blocking, pinned, stream, source,
                                  target): "h2d", "d2h", or "d2d" across indices; two addresses
    syncs                         a name for each wait of the host: "Event.synchronize", "copy", ...
    host_waited_for(work)         `work` is a recorded event or an item of `copies`
    is_ordered_after(stream, work)    whether what is issued on `stream` now must follow `work`
    touched                       the indices on which CUDA would have created a context
    calls, threads                Call(name, thread) for operators, allocations, pinning, stream
                                  and event calls; the names of those threads
    passive_calls                 the same for `is_pinned`, `set_device` and `set_stream`

    eager = False                 True: every poll finds the work done, the allocator's too
    real_time = False             True: waits really sleep, and polls follow the virtual timeline
    copy_ms = 0.0                 virtual duration of each host-to-device copy
    fail_registration = False     True: `cudaHostRegister` returns an error
    pluggable = False             True: the allocator ignores `record_stream`, as RMM's does

By default a poll succeeds only if the host has already waited. So a block under `record_stream`
is reused only then, and a host that runs ahead without limit shows as growing `reserved()`.

What counts as a race
---------------------
    "unordered access"            two streams use the same bytes, one writing, with no wait between
    "freed memory reused early"   the same across a free: a missing `record_stream`
    "was rewritten"               the pinned side of a copy changed before the host knew it ended
    "was unregistered", "was unmapped", "was used by a copy"      likewise
    "was freed"                   likewise, but only if the copy went through a `from_numpy` alias
                                  at an offset, which torch's pinned allocator does not track

Reading the target of a non-blocking copy to the host too early is not recorded: it yields 0xFF
bytes (NaN, -1), as does uninitialized device or pinned memory.

Limits
------
Rewriting pinned bytes with the same values goes unseen. What one thread has waited for, all have.
Backward runs on the caller's current stream. There is no `torch.Generator("sim")`, generic
`torch.Stream` or `torch.Event`, autocast or graph capture. `pin_memory=True` works in `empty`,
`empty_like`, `empty_strided`, `zeros`, `ones`, `full` and `tensor`. A cached block serves requests
down to half its size and is never split. Sparse tensors only move, clone and show their components.
"""

from .inspection import Simulator
from .registration import install, missing_hook

__all__ = ["Simulator", "install", "missing_hook"]
