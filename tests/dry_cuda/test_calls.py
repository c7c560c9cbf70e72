"""What the loader asks of CUDA in steady state, from dry CUDA's log."""

import threading
from itertools import islice

import pytest
import torch

from prefetch import PrefetchLoader
from tests import dry_cuda
from tests.support import filled, numbered_loader, run_python

pytestmark = pytest.mark.dry_cuda

WARM_UP, LOGGED, LENGTH = 20, 10, 40  # batches
SMALL = (4, 3, 8, 8)
NORMALIZED = {"mean": 0.5, "std": 0.25}
ALLOCATIONS = {"cudaMalloc", "cudaFree", "cudaHostAlloc", "cudaFreeHost"}
PAGE_LOCKS = {"cudaHostRegister", "cudaHostUnregister"}
SYNCHRONIZATIONS = {"cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy"}


def pairs(shape=(4, 3, 64, 64), pin=False):
    batch = filled(7, shape), torch.arange(4)
    return [tuple(t.pin_memory() for t in batch) if pin else batch] * LENGTH


def detections():
    targets = [{"boxes": torch.rand(n + 1, 4), "labels": torch.arange(n + 1)} for n in range(4)]
    return [([filled(n, (3, 120, 100 + n)) for n in range(4)], targets)] * LENGTH


def workers():
    return numbered_loader(4 * LENGTH, num_workers=2)


# For each case, its source and the loader's options.
CASES = {
    "pinned": (lambda: pairs(pin=True), {}),
    "pageable": (pairs, {}),
    "normalized": (lambda: pairs(SMALL), NORMALIZED),
    "transform": (lambda: pairs(SMALL), {"transform": lambda batch: (batch[0] + 1, batch[1])}),
    "detections": (detections, {}),
    "reader thread": (pairs, {"background": True}),
    "shared buffers": (workers, {}),
    "no shared buffers": (workers, {"shared_buffers": False}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    make_source, options = CASES[request.param]
    return make_source(), options


@pytest.fixture(scope="module", params=["default stream", "own stream"])
def steady_state(request, case):
    """The log of some batches in mid-epoch, and the stream that the loop ran on."""
    source, options = case
    stream = torch.cuda.Stream() if request.param == "own stream" else torch.cuda.default_stream()
    with torch.cuda.stream(stream), PrefetchLoader(source, "cuda", **options) as loader:
        batches = iter(loader)
        assert sum(1 for _ in islice(batches, WARM_UP)) == WARM_UP
        with dry_cuda.calls() as log:
            assert sum(1 for _ in islice(batches, LOGGED)) == LOGGED
    return log, dry_cuda.stream_id(stream)


def named(log, *names):
    return [call for call in log if call["call"] in names]


def test_every_copy_is_from_pinned_memory_on_the_side_stream(steady_state):
    log, loops_stream = steady_state
    copies = named(log, "cudaMemcpyAsync")
    uploads = [copy for copy in copies if copy["source"] != "device"]
    assert len(uploads) >= LOGGED
    assert {(copy["source"], copy["target"]) for copy in uploads} == {("pinned", "device")}
    (side_stream,) = {call["stream"] for call in copies + named(log, "launch")}
    assert side_stream not in (loops_stream, "0")


def test_the_loops_stream_waits_for_the_side_stream_once_a_batch(steady_state):
    log, loops_stream = steady_state
    side_stream = named(log, "cudaMemcpyAsync")[0]["stream"]
    recorded_on, awaited = {}, []
    for call in log:
        if call["call"] == "cudaEventRecord":
            recorded_on[call["event"]] = call["stream"]
        elif call["call"] == "cudaStreamWaitEvent" and call["stream"] == loops_stream:
            # An event may have been recorded just before the log began.
            awaited.append(recorded_on.get(call["event"], None if awaited else side_stream))
    assert awaited == [side_stream] * LOGGED


def test_nothing_allocates_or_synchronizes(steady_state):
    log, _ = steady_state
    assert named(log, *ALLOCATIONS, *PAGE_LOCKS, *SYNCHRONIZATIONS) == []


def test_the_reader_thread_makes_no_call_but_to_select_its_device(case):
    source, options = case
    options = options | {"background": True}
    with dry_cuda.calls() as log, PrefetchLoader(source, "cuda", **options) as loader:
        batches = iter(loader)
        next(batches)
        readers = {str(t.native_id) for t in threading.enumerate() if "reader" in t.name}
        assert sum(1 for _ in batches) == LENGTH - 1
    assert readers and len(log) > LENGTH
    assert [call["call"] for call in log if call["thread"] in readers] in ([], ["cudaSetDevice"])


ON_THE_SECOND_GPU = """
import gc, torch
from prefetch import PrefetchLoader, to_cpu_async, to_device
from tests import dry_cuda
from tests.dry_cuda.test_calls import CASES

for name, (make_source, options) in CASES.items():
    with torch.cuda.device(1):  # `pin_memory` opens a context on the current GPU
        source = make_source()
    with PrefetchLoader(source, "cuda:1", **options) as loader:
        for batch in loader:
            pass
        next(iter(loader))
        str(loader.stats)
    assert not dry_cuda.has_context(0), name
to_cpu_async(to_device(CASES["detections"][0]()[0], "cuda:1")).result()
del loader, source, batch
gc.collect()
assert dry_cuda.has_context(1) and not dry_cuda.has_context(0)
assert torch.cuda.current_device() == 0
torch.zeros(1, device="cuda:0")
assert dry_cuda.has_context(0)
"""


def test_the_second_gpu_opens_no_context_on_the_first(monkeypatch):
    monkeypatch.setenv("DRY_CUDA_DEVICES", "2")
    run_python(ON_THE_SECOND_GPU)
