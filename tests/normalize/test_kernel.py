"""The Triton kernel without a GPU: values from the interpreter, machine code from the compiler."""

import functools
import itertools
import sys

import pytest
import torch

from prefetch.normalize import Normalize
from prefetch.normalize.formula import Formula
from prefetch.normalize.layout import Blocks
from tests.normalize import triton_stand_ins as stand_ins
from tests.normalize.reference import MEAN, STD, assert_matches, expected, images, statistics

interpreted, compile_for = stand_ins.interpreted, stand_ins.compile_for

LAYOUT_PAIRS = list(itertools.product([False, True], repeat=2))
TABLE = torch.tensor(Formula.parse(MEAN, STD, None).rows(65535)).repeat(1, 16)
wide_images = functools.partial(images, dtype=torch.uint16)  # uint8 is looked up: test_lookup.py


def run_kernel(normalize, x):
    """Sends a CPU tensor down the branch for CUDA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cuda", True)
        result = normalize(x)
    assert normalize.path == "Triton kernel"
    return result


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(("last_in", "last_out"), LAYOUT_PAIRS)
class TestInterpreted:
    def test_every_type(self, last_in, last_out):
        for source, target in [
            (torch.uint8, torch.float32),
            (torch.uint8, torch.bfloat16),
            (torch.uint16, torch.float16),
            (torch.float16, torch.float32),
            (torch.bfloat16, torch.float32),
            (torch.float32, torch.float16),
        ]:
            x = images(2, 3, 5, 7, dtype=source, channels_last=last_in)
            result = run_kernel(Normalize(MEAN, STD, dtype=target, channels_last=last_out), x)
            # The interpreter truncates to bfloat16; compiled code rounds.
            assert_matches(result, expected(x), ulps=1 if target == torch.bfloat16 else 0.5)

    def test_it_gives_the_bits_of_the_cpu(self, last_in, last_out):
        for channels, pixels in [(1, 1025), (2, 1), (3, 1008), (3, 2049), (4, 1024), (13, 900)]:
            x = wide_images(2, channels, 1, pixels, channels_last=last_in)
            for mean, std in [statistics(channels), (0.5, 0.5)]:
                normalize = Normalize(mean, std, channels_last=last_out)
                assert torch.equal(run_kernel(normalize, x), normalize(x))

    def test_it_writes_nothing_past_the_end(self, interpreted, last_in, last_out):
        memory = torch.full((9000,), torch.nan)
        blocks = Blocks(2, 3, 1030, last_in, last_out)
        interpreted.launch(wide_images(9000), memory, TABLE, blocks)
        assert torch.equal(memory.isfinite(), torch.arange(9000) < 2 * 3 * 1030)

    @pytest.mark.parametrize(("count", "pixels"), [(2**21, 1000), (1, 2**31 - 1), (1, 2**31 + 5)])
    def test_past_two_to_the_31_elements(self, interpreted, last_in, last_out, count, pixels):
        """Runs only the last program, on memory that is mapped but otherwise never touched."""
        source = stand_ins.mapped(count, pixels, torch.uint16, last_in)
        target = stand_ins.mapped(count, pixels, torch.float16, last_out)
        source[-1, :, -5:] = wide_images(3, 5)
        blocks = Blocks(count, 3, pixels, last_in, last_out)
        stand_ins.run_last_program(interpreted, source, target, TABLE, blocks)
        assert_matches(target[-1, :, -5:], expected(wide_images(3, 5), channel_dim=0))


@pytest.mark.parametrize("arch", [80, 90])
def test_compiled_code_has_wide_stores_and_no_spills(compile_for, arch, tmp_path):
    launched = compile_for(arch)
    for (last_in, last_out), dtype in itertools.product(
        LAYOUT_PAIRS, [torch.float32, torch.bfloat16]
    ):
        x = wide_images(2, 3, 224, 224, channels_last=last_in)
        run_kernel(Normalize(MEAN, STD, dtype=dtype, channels_last=last_out), x)
        stand_ins.assert_wide_stores_and_no_spills(launched[-1], tmp_path)
        ptx = launched[-1].asm["ptx"]
        assert "fma." not in ptx
        assert dtype != torch.bfloat16 or "cvt.rn.bf16" in ptx


def test_new_sizes_do_not_recompile(compile_for):
    launched = compile_for(90)
    normalize = Normalize(MEAN, STD)
    for count, side in itertools.product([1, 2, 7, 16], [8, 15, 32, 33, 224]):
        run_kernel(normalize, images(count, 3, side, side))
    # One variant for pixel counts that are multiples of 16, and one for the others.
    assert len({id(kernel) for kernel in launched}) == 2


def test_the_extreme_sizes_compile(compile_for):
    launched = compile_for(90)
    launch = sys.modules[stand_ins.KERNEL].launch
    for pixels, interleaved in itertools.product([1, 2**31], [False, True]):
        launch(
            wide_images(16), torch.empty(16).half(), TABLE, Blocks(1, 3, pixels, False, interleaved)
        )
    widths = [kernel.src.signature["pixels"] for kernel in launched]
    assert widths[2:] == ["i64", "i64"]
