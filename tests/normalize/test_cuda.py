"""The choice between the kernel and its fallback, and the kernel on a real GPU."""

import contextlib
import gc
import itertools
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from prefetch.normalize import Normalize, cuda
from prefetch.normalize.layout import Blocks
from tests.normalize import triton_stand_ins as stand_ins
from tests.normalize.reference import MEAN, STD, assert_matches, expected, images

LAYOUT_PAIRS = list(itertools.product([False, True], repeat=2))
KERNEL = "prefetch.normalize.kernel"


@pytest.fixture(autouse=True)
def _forget_failures(monkeypatch):
    monkeypatch.setattr(cuda.launcher, "failure", None)


@pytest.fixture
def needs_triton():
    pytest.importorskip("triton")


def break_the_build(monkeypatch):
    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setitem(sys.modules, KERNEL, types.SimpleNamespace(launch=launch))


def uninstall_triton(monkeypatch):
    monkeypatch.delitem(sys.modules, KERNEL, raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)


@pytest.mark.usefixtures("needs_triton")
@pytest.mark.parametrize(
    ("damage", "reason"),
    [(break_the_build, "failed to build the kernel"), (uninstall_triton, "is not installed")],
)
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_without_triton_it_warns_once_and_falls_back(monkeypatch, damage, reason, kind):
    x = images(2, 3, 4, 4).to(kind)
    damage(monkeypatch)
    if kind == "cpu":  # takes the branch for CUDA
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for normalize in (Normalize(MEAN, STD), Normalize(MEAN, STD)):
            assert_matches(normalize(x), expected(x))
            assert normalize.path == f"torch operators (Triton {reason})"
    assert [reason in str(warning.message) for warning in caught] == [True]


def test_the_launch_is_on_the_tensors_device(monkeypatch):
    selected, seen = [], []

    @contextlib.contextmanager
    def select(index):
        selected.append(index)
        yield
        selected.pop()

    kernel = types.SimpleNamespace(launch=lambda *_: seen.extend(selected))
    monkeypatch.setitem(sys.modules, KERNEL, kernel)
    monkeypatch.setattr(torch.cuda, "device", select)
    x = types.SimpleNamespace(dtype=torch.float32, get_device=lambda: 1)
    table = types.SimpleNamespace(values=None)
    assert cuda.launcher.launch(x, x, table, Blocks(1, 3, 16, False, False)) is None
    assert seen == [1]


@pytest.mark.gpu
@pytest.mark.usefixtures("needs_triton")
class TestOnAGpu:
    @pytest.mark.parametrize(("last_in", "last_out"), LAYOUT_PAIRS)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    def test_the_kernel_gives_the_bits_of_the_cpu(self, last_in, last_out, dtype):
        normalize = Normalize(MEAN, STD, dtype=dtype, channels_last=last_out)
        # test_torchvision_bits.py has uint8, which takes the other branch.
        x = images(3, 3, 224, 224, dtype=torch.uint16, channels_last=last_in)
        result = normalize(x.cuda())
        assert normalize.path == "Triton kernel"
        assert torch.equal(result.cpu(), normalize(x))

    @pytest.mark.parametrize(("last_in", "last_out"), LAYOUT_PAIRS)
    def test_past_two_to_the_31_elements(self, last_in, last_out):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 8 * 2**30:
            pytest.skip("needs 8 GiB of free GPU memory")
        shape = (700, 1024, 1024, 3) if last_in else (700, 3, 1024, 1024)
        x = torch.empty(shape, dtype=torch.uint8, device="cuda")
        for image in x:
            image.random_()
        x = x.movedim(3, 1) if last_in else x
        normalize = Normalize(MEAN, STD, dtype=torch.float16, channels_last=last_out)
        result = normalize(x)
        assert normalize.path == "Triton kernel"
        for index in (0, 2**31 // x[0].numel(), -1):
            assert_matches(result[index], expected(x[index]))

    def test_new_sizes_do_not_recompile(self, monkeypatch):
        knobs = pytest.importorskip("triton.knobs", reason="Triton has this hook from 3.4 on")
        normalize = Normalize(MEAN, STD)
        for side in (224, 15):  # pixel counts that are and are not multiples of 16
            normalize(images(2, 3, side, side).cuda())
        compiled = []
        hook = lambda **details: compiled.append(details["key"])  # noqa: E731
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", hook)
        for count, side in itertools.product([1, 7, 16], [32, 33, 299]):
            normalize(images(count, 3, side, side).cuda())
        assert (compiled, normalize.path) == ([], "Triton kernel")

    def test_a_replayed_launch_serves_only_inputs_like_the_first(self):
        normalize = Normalize(MEAN, STD)
        memory = images(2 * 3 * 64 + 16).cuda()
        views = [memory[start : start + 384].view(2, 3, 8, 8) for start in (0, 16, 1, 0, 1)]
        floats = views[0] / 255
        for x in (*views, views[0].mT, floats, floats.clone().requires_grad_(), floats):
            result = normalize(x)
            assert_matches(result.detach(), expected(x.detach()))
            assert result.requires_grad == x.requires_grad

    def test_a_replay_outlives_tritons_own_copy_of_the_kernel(self, monkeypatch):
        """Triton drops one copy if two threads compile a kernel together."""
        stand_ins.skip_unless_launches_are_replayed()
        module, normalize = stand_ins.load_kernel(monkeypatch), Normalize(MEAN, STD)
        x = images(2, 3, 8, 8).cuda()
        first = normalize(x)
        module.normalize_kernel.device_caches.clear()
        gc.collect()
        assert torch.equal(normalize(x), first)

    def test_two_threads_make_the_first_launch_together(self, monkeypatch):
        from triton.runtime import driver

        stand_ins.load_kernel(monkeypatch)
        load, loads = driver.active.utils.load_binary, []

        def load_slowly(*arguments):
            loads.append(time.sleep(0.3))  # The other thread would launch or load it now.
            return load(*arguments)

        def run(normalize):
            together.wait()
            return [normalize(x), normalize(x)], normalize.path

        monkeypatch.setattr(driver.active.utils, "load_binary", load_slowly)
        x, together = images(2, 3, 8, 8).cuda(), threading.Barrier(2)
        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(run, [Normalize(MEAN, STD), Normalize(MEAN, STD)]))
        assert len(loads) == 1
        for results, path in outcomes:
            assert path == "Triton kernel"
            assert_matches(torch.cat(results), expected(torch.cat([x, x])))

    def test_later_calls_do_not_synchronize(self):
        normalize, x = Normalize(MEAN, STD), images(4, 3, 32, 32).cuda()
        normalize(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = [normalize(view) for view in (x, x[1:], x.mT) * 7]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_matches(results[-1], expected(x.mT))

    def test_a_device_that_is_not_the_current_one(self):
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        normalize, x = Normalize(MEAN, STD), images(2, 3, 32, 32)
        with torch.cuda.device(0):
            assert_matches(normalize(x.to("cuda:1")), expected(x))
            assert (normalize.path, torch.cuda.current_device()) == ("Triton kernel", 0)
