"""Dry CUDA: torch's real CUDA code on a machine with no GPU.

    tests/dry_cuda/run python -m pytest -m gpu
    DRY_CUDA_VALUES=0 tests/dry_cuda/run python script.py   # no copies or kernels: times the host
    DRY_CUDA_DEVICES=2 tests/dry_cuda/run python script.py

`run` preloads driver/, which answers the CUDA runtime's and driver's calls from host memory.
Torch's caching and pinned allocators, streams, events and copies are the real ones, and so are
Triton's compiler and launcher. site/ gives the kernels their values, from torch's CPU kernels and
Triton's interpreter. The interpreter is slow: keep images small.

It shows:
- whether the CUDA-only lines run, and give the right values;
- each CUDA call with its stream, thread and kind of memory, hidden synchronization included;
- the host's time for each batch, less the time inside a real driver;
- a context on the wrong GPU, and a CUDA call in a forked child;
- a Triton launch whose arguments break what the kernel was specialized for.

It cannot show:
- any GPU speed;
- races, as every call ends at once. The simulated device finds those;
- CUDA graphs, Inductor, cuDNN, NCCL, sparse and fused RNN kernels, or the compiled Triton binary;
- whether a real driver page-locks a given mapping.

Mark a test that needs any of these `real_gpu(reason)`, and one that reads the log `dry_cuda`.
"""

import contextlib
import ctypes
import os


def active():
    """Whether this process runs on dry CUDA."""
    return os.environ.get("DRY_CUDA") == "1"


def has_values():
    """False where copies and kernels do nothing, so that the host can be timed."""
    return os.environ.get("DRY_CUDA_VALUES") != "0"


@contextlib.contextmanager
def calls():
    """Yields a list that afterwards holds a dict of strings for each CUDA call, from any thread.

    Each has "call", "thread" (its native id) and "device" (the current one). Some have "stream"
    ("0" is the default stream), "event", "bytes", and "source" and "target" ("pageable", "pinned"
    or "device"). A kernel is the call "launch". Lookups such as cudaGetDevice are left out.
    """
    driver = _driver()
    driver.dry_stop_log.restype = ctypes.c_char_p
    rows = []
    driver.dry_start_log()
    try:
        yield rows
    finally:
        text = driver.dry_stop_log()
    if text is None:
        raise OverflowError("dry CUDA's log is full: record fewer calls")
    for call, *details in map(str.split, text.decode().splitlines()):
        rows.append({"call": call, **dict(detail.split("=") for detail in details)})


def stream_id(stream):
    """What the log calls this `torch.cuda.Stream`."""
    return str(_driver().dry_stream_id(ctypes.c_void_p(stream.cuda_stream)))


def has_context(index):
    """Whether any call has opened a context on this GPU."""
    return bool(_driver().dry_has_context(index))


def _driver():
    return ctypes.CDLL("libcuda.so.1")
