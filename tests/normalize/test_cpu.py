"""Chunks, threads and recycled outputs."""

import itertools
import threading

import pytest
import torch

from prefetch.normalize import Normalize, cpu
from tests.normalize.reference import MEAN, STD, assert_matches, expected, images

LARGE = (4, 3, 160, 160)  # its output comes from the pool


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"_CACHED": 300, "_PER_THREAD": 200, "_ROW": 7, "_SERIAL": 64}.items():
        monkeypatch.setattr(cpu, name, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@pytest.mark.parametrize("shape", [(23, 3, 4, 5), (3, 3, 15, 17)], ids=["grouped", "split"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_chunks_cover_the_batch_once(cpu_path, small_chunks, shape, dtype):
    threads = set(threading.enumerate())
    for last_in, last_out, statistics, source in itertools.product(
        [False, True], [False, True], [(MEAN, STD), (0.4, 0.3)], [torch.uint8, torch.float32]
    ):
        x = images(*shape, dtype=source, channels_last=last_in)
        normalize = Normalize(*statistics, dtype=dtype, channels_last=last_out)
        with torch.inference_mode():
            assert_matches(normalize(x), expected(x, *statistics))
        if source == torch.float32:
            assert normalize.path == "NumPy"
        elif dtype != torch.float64:
            assert normalize.path == cpu_path
    assert set(threading.enumerate()) <= threads


@pytest.mark.usefixtures("small_chunks")
def test_an_error_on_a_helper_thread_is_raised(monkeypatch):
    failed = threading.Event()

    def fail_on_a_helper(*_):
        if threading.current_thread().name.startswith("prefetch-normalize"):
            failed.set()
            raise MemoryError
        failed.wait(10)

    monkeypatch.setattr(cpu, "_apply", fail_on_a_helper)
    with pytest.raises(MemoryError):
        Normalize(MEAN, STD)(images(23, 3, 4, 5))


def test_a_dropped_output_is_recycled():
    normalize, x = Normalize(MEAN, STD), images(*LARGE)
    address = normalize(x).data_ptr()
    decoy = torch.empty(2**21, dtype=torch.uint8)  # would take the block, had it been freed
    assert normalize(x).data_ptr() == address != decoy.data_ptr()


@pytest.mark.parametrize(
    "keep",
    [lambda y: y, lambda y: y[1, 2], torch.detach, lambda y: y.numpy()],
    ids=["itself", "view", "detached", "numpy"],
)
def test_an_output_that_is_still_held_is_never_overwritten(keep):
    normalize, x = Normalize(MEAN, STD), images(*LARGE)
    kept = [keep(normalize(x + step)) for step in range(7)]
    for step, each in enumerate(kept):
        assert_matches(torch.as_tensor(each), torch.as_tensor(keep(expected(x + step))))


def test_an_output_saved_for_backward_is_never_overwritten():
    normalize, x = Normalize(MEAN, STD), images(*LARGE)
    weight = torch.ones(LARGE, requires_grad=True)
    loss = (weight * normalize(x)).sum()
    normalize(torch.zeros_like(x))
    loss.backward()
    assert_matches(weight.grad, expected(x))


def test_memory_first_used_in_inference_mode_serves_training():
    normalize, x = Normalize(MEAN, STD), images(*LARGE)
    with torch.inference_mode():
        normalize(x)
    assert_matches(normalize(x).neg_(), -expected(x))
