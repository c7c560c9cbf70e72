"""`Lookup` copies the table's bits, by every implementation and from every layout."""

import gc
import itertools
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from prefetch.compiled.registry import registry
from prefetch.normalize import Normalize, cpu, cpu_kernel, cuda, lookup
from prefetch.normalize.device_table import DeviceTable
from prefetch.normalize.layout import CHANNELS_LAST, Blocks
from prefetch.normalize.lookup import Lookup
from tests.normalize import triton_stand_ins as stand_ins

interpreted, compile_for = stand_ins.interpreted, stand_ins.compile_for

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
LAYOUT_PAIRS = list(itertools.product([False, True], repeat=2))
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_table(channels=3, dtype=torch.float32):
    """Random bits, with the values that arithmetic would not keep."""
    table = torch.randint(256, (channels, 256 * dtype.itemsize), dtype=torch.uint8).view(dtype)
    table[:, :3] = torch.tensor([-0.0, torch.nan, -torch.inf])
    bits(table)[:, 3:5] = torch.tensor([-1, 1])  # a NaN with a payload, and a subnormal number
    return table


def make_pixels(*shape, interleaved=False):
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    pixels.view(-1)[:5] = torch.arange(5)[: pixels.numel()]
    return pixels.movedim(-3, -1).contiguous().movedim(-1, -3) if interleaved else pixels


def bits(tensor):
    return tensor.view(INTEGERS[tensor.itemsize])


def assert_right(result, pixels, table, channels_last=False):
    expected = bits(table)[torch.arange(len(table)).view(-1, 1, 1), pixels.cpu().long()]
    assert (result.dtype, result.device) == (table.dtype, pixels.device)
    assert torch.equal(bits(result.cpu()), expected)
    layout = CHANNELS_LAST.get(pixels.ndim) if channels_last else None
    assert result.is_contiguous(memory_format=layout or torch.contiguous_format)


def every_layout(device="cpu"):
    for interleaved in (False, True):
        for channels in (1, 3, 4):
            pixels = make_pixels(2, channels, 3, 150, interleaved=interleaved).to(device)
            yield from (pixels, pixels[0], pixels[..., 1:], pixels[..., ::3], pixels.mT)
        yield pixels[:1].expand(2, -1, -1, -1)
        yield pixels[:0]
        yield make_pixels(2, 3, 1, 1, interleaved=interleaved).to(device)
        for channels in (1, 3):
            yield make_pixels(2, 2, channels, 5, 16, interleaved=interleaved).to(device)


def check_every_layout(device="cpu", dtype=torch.float32):
    """Returns the paths that were taken."""
    look_up, paths = Lookup(), set()
    tables = {channels: make_table(channels, dtype) for channels in (1, 3, 4)}
    for pixels, channels_last in itertools.product(every_layout(device), [False, True]):
        table = tables[pixels.shape[-3]]
        result = look_up(pixels, table, channels_last=channels_last)
        assert_right(result, pixels, table, channels_last)
        if pixels.numel():
            paths.add(look_up.path)
    return paths


@pytest.fixture
def as_on_cuda(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)


class TestOnTheCpu:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_every_layout(self, cpu_path, dtype):
        path = "NumPy (no kernel for this dtype)" if dtype == torch.float64 else cpu_path
        assert check_every_layout(dtype=dtype) == {path}

    def test_small_batches_ask_for_no_kernel(self, monkeypatch):
        monkeypatch.delattr(cpu, "registry")
        assert check_every_layout() == {"NumPy (few pixels)"}

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_one_image_at_any_alignment_and_nothing_beside_it(self, cpu_path, dtype):
        table = make_table(dtype=dtype)
        for width, start, interleaved in itertools.product([1, 64, 65, 200], [0, 1, 33], [0, 1]):
            image = make_pixels(3, 2, width, interleaved=interleaved).numpy()
            for pixels in (image, image[:, :, ::-1], image[::-1, ::-1]):
                memory = torch.zeros(start + pixels.size + 64, dtype=dtype)
                out = memory[start : start + pixels.size].view(pixels.shape)
                assert lookup.on_cpu(pixels, table, out) == cpu_path
                assert_right(out, torch.from_numpy(pixels.copy()), table)
                assert not bits(memory[:start]).any() and not bits(memory[-64:]).any()

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_an_interleaved_image_at_any_alignment(self, cpu_path, dtype):
        table = make_table(dtype=dtype)
        for width, start, gap in itertools.product([1, 40, 131], [0, 1, 2, 33], [0, 1]):
            pixels = make_pixels(3, 2, width)
            memory = torch.zeros(start + 2 * width * (3 + gap) + 64, dtype=dtype)
            out = memory[start:-64].view(2, width, -1)[..., :3].permute(2, 0, 1)
            lookup.on_cpu(pixels.numpy(), table, out)
            assert_right(out.contiguous(), pixels, table)
            out.zero_()
            assert not bits(memory).any()

    def test_one_image_into_any_dense_layout(self, cpu_path):
        pixels, table = make_pixels(3, 70, 70), make_table(1).expand(3, -1)
        for order in itertools.permutations(range(3)):
            out = torch.empty_permuted(pixels.shape, order)
            lookup.on_cpu(pixels.numpy(), table, out)
            assert_right(out.contiguous(), pixels, table)

    def test_the_probe_notices_a_wrong_kernel(self, monkeypatch):
        pytest.importorskip("numba")
        assert registry.wait("lookup") == {}
        assert cpu_kernel._probe()
        monkeypatch.setitem(cpu_kernel._LOOPS, 2, lambda *arguments: None)
        assert not cpu_kernel._probe()

    def test_an_output_is_recycled_only_once_it_is_dropped(self):
        look_up, pixels, table = Lookup(), make_pixels(2, 3, 256, 256), make_table()
        kept = look_up(pixels, table)
        address = look_up(pixels + 1, table).data_ptr()
        decoy = torch.empty(2**21, dtype=torch.uint8)  # would take the block, had it been freed
        assert look_up(pixels + 2, table).data_ptr() == address != decoy.data_ptr()
        assert_right(kept, pixels, table)


def test_a_new_table_is_never_taken_for_a_dead_one(device):
    look_up, pixels = Lookup(), make_pixels(1, 3, 2, 8).to(device)
    for _ in range(lookup._MAX_TABLES + 5):
        table = make_table()
        assert_right(look_up(pixels, table), pixels, table)
        del table
    assert len(look_up._tables) == lookup._MAX_TABLES


@pytest.mark.parametrize(
    ("pixels", "table"),
    [
        (torch.zeros(3, 2, 2, dtype=torch.int8), torch.zeros(3, 256)),
        (torch.zeros(4, 2, 2, dtype=torch.uint8), torch.zeros(3, 256)),
        (torch.zeros(3, 2, dtype=torch.uint8), torch.zeros(3, 256)),
        (torch.zeros(3, 2, 2, dtype=torch.uint8), torch.zeros(3, 255)),
    ],
)
def test_what_would_be_read_out_of_bounds_is_refused(pixels, table):
    with pytest.raises(ValueError, match="shape"):
        Lookup()(pixels, table)
    with pytest.raises(ValueError, match="shape"):
        lookup.on_cpu(pixels.numpy(), table, torch.empty(pixels.shape))


@pytest.mark.parametrize("out", [torch.empty(3, 2, 1), torch.empty(3, 2, 2).half()])
def test_an_output_that_does_not_fit_is_refused(out):
    with pytest.raises(ValueError, match="out must be"):
        lookup.on_cpu(np.zeros((3, 2, 2), np.uint8), torch.zeros(3, 256), out)


@pytest.mark.usefixtures("as_on_cuda")
class TestTritonWithoutAGpu:
    def test_every_layout(self, interpreted):
        assert check_every_layout() == {"Triton kernel"}

    @pytest.mark.parametrize(("last_in", "last_out"), LAYOUT_PAIRS)
    def test_every_dtype(self, interpreted, last_in, last_out):
        look_up, pixels = Lookup(), make_pixels(2, 3, 1, 1030, interleaved=last_in)
        for table in (make_table(dtype=dtype) for dtype in DTYPES):
            assert_right(look_up(pixels, table, channels_last=last_out), pixels, table, last_out)
            assert look_up.path == "Triton kernel"

    @pytest.mark.parametrize(("last_in", "last_out"), LAYOUT_PAIRS)
    @pytest.mark.parametrize(("count", "size"), [(2**21, 1000), (1, 2**31 + 5)])
    def test_past_two_to_the_31_elements(self, interpreted, last_in, last_out, count, size):
        source = stand_ins.mapped(count, size, torch.uint8, last_in)
        target = stand_ins.mapped(count, size, torch.float16, last_out)
        pixels, table = make_pixels(3, 1, 5), make_table(dtype=torch.float16)
        source[-1, :, None, -5:] = pixels
        blocks = Blocks(count, 3, size, last_in, last_out)
        stand_ins.run_last_program(interpreted, source, target, table, blocks)
        assert_right(target[-1, :, None, -5:].contiguous(), pixels, table)

    @pytest.mark.parametrize(("arch", "dtype"), [(80, torch.float32), (90, torch.bfloat16)])
    def test_compiled_code(self, compile_for, arch, dtype, tmp_path):
        launched = compile_for(arch)
        for last_in, last_out in LAYOUT_PAIRS:
            pixels = make_pixels(2, 3, 224, 224, interleaved=last_in)
            Lookup()(pixels, make_table(dtype=dtype), channels_last=last_out)
            stand_ins.assert_wide_stores_and_no_spills(launched.pop(), tmp_path)

    def test_without_triton_it_warns_and_falls_back(self, monkeypatch):
        monkeypatch.setattr(cuda.launcher, "failure", None)
        monkeypatch.delitem(sys.modules, stand_ins.KERNEL, raising=False)
        monkeypatch.setitem(sys.modules, "triton", None)
        with pytest.warns(UserWarning, match="Triton is not installed"):
            paths = set().union(*(check_every_layout(dtype=dtype) for dtype in DTYPES))
        assert paths == {"torch operators (Triton is not installed)"}


def test_every_layout_on_an_accelerator(accelerator):
    kernel = accelerator.type == "cuda"
    path = "Triton kernel" if kernel else "torch operators (no kernel for sim)"
    assert check_every_layout(accelerator, torch.bfloat16) == {path}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_replayed_launch_serves_only_calls_like_the_first(dtype):
    look_up, tables = Lookup(), [make_table(dtype=dtype) for _ in range(2)]
    memory = torch.randint(256, (400,), dtype=torch.uint8).cuda()
    views = [memory[start : start + 384].view(2, 3, 8, 8) for start in (0, 16, 1, 0)]
    for pixels, table, last in itertools.product([*views, views[0].mT], tables, [False, True]):
        assert_right(look_up(pixels, table, channels_last=last), pixels, table, last)
        assert look_up.path == "Triton kernel"


@pytest.mark.gpu
def test_later_calls_neither_synchronize_nor_go_through_triton(monkeypatch):
    stand_ins.skip_unless_launches_are_replayed()
    look_up, pixels, table = Lookup(), make_pixels(2, 3, 8, 8).cuda(), make_table()
    look_up(pixels, table)
    monkeypatch.delattr(cuda, "launcher")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = look_up(pixels, table)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(result, pixels, table)


@pytest.mark.gpu
@pytest.mark.parametrize("version", ["3.2.0", "3.30.0"])
def test_both_kernels_take_the_ordinary_launch_with_an_unchecked_triton(version, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    kernel = stand_ins.load_kernel(monkeypatch).normalize_kernel
    kernel.run = Mock(wraps=kernel.run)
    look_up, normalize = Lookup(), Normalize(0.5, 0.5)
    pixels, table = make_pixels(2, 3, 8, 8).cuda(), make_table()
    normalized = normalize(pixels.cpu())
    for _ in range(3):
        assert_right(look_up(pixels, table), pixels, table)
        assert torch.equal(normalize(pixels).cpu(), normalized)
    assert kernel.run.call_count == 6


def test_later_calls_neither_upload_nor_wait(sim):
    look_up, pixels, table = Lookup(), make_pixels(2, 3, 4, 4).to("sim:0"), make_table()
    look_up(pixels, table)
    sim.clear_logs()
    result = look_up(pixels[1:], table)
    assert (sim.copies, sim.syncs) == ([], [])
    assert_right(result, pixels[1:], table)


def use_on_two_streams_then_drop(device, delay):
    module, look_up = torch.get_device_module(device), Lookup()
    pixels, table = make_pixels(2, 3, 8, 8).to(device), make_table()
    first, second = module.Stream(device), module.Stream(device)
    results = []
    for stream in (first, second):
        with module.stream(stream):
            delay()
            results.append(look_up(pixels, table))
    del look_up
    gc.collect()
    with module.stream(first):
        squatters = [torch.zeros(3, 256, device=device) for _ in range(8)]
    module.synchronize(device)
    del squatters
    for result in results:
        assert_right(result, pixels, table)


def test_the_table_is_complete_and_alive_on_a_second_stream(accelerator, delay):
    use_on_two_streams_then_drop(accelerator, delay)


def test_without_the_hold_the_table_is_recycled_early(sim, delay, monkeypatch):
    monkeypatch.setattr(DeviceTable, "hold_for_current_stream", lambda self: None)
    with sim.expect_race("freed memory reused early"):
        use_on_two_streams_then_drop(torch.device("sim:0"), delay)
