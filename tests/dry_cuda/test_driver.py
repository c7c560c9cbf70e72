"""Dry CUDA itself: it must see, and refuse, what the other tests rely on it for."""

import threading

import pytest
import torch

from tests import dry_cuda

pytestmark = pytest.mark.dry_cuda


def test_the_log_has_each_copy_with_its_stream_thread_and_memory():
    pageable, pinned = torch.arange(4), torch.arange(4).pin_memory()
    side = torch.cuda.Stream()
    with dry_cuda.calls() as log:
        pageable.cuda()
        with torch.cuda.stream(side):
            moved = pinned.to("cuda", non_blocking=True)
    copies = [(c["source"], c["stream"]) for c in log if c["call"] == "cudaMemcpyAsync"]
    assert copies == [("pageable", "0"), ("pinned", dry_cuda.stream_id(side))]
    assert [c["stream"] for c in log if c["call"] == "cudaStreamSynchronize"] == ["0"]
    assert {c["thread"] for c in log} == {str(threading.get_native_id())}
    assert (moved * 2).tolist() == [0, 2, 4, 6]


@pytest.fixture(scope="module")
def kept_kernel():
    """Launches a compiled `target = source * 2`, for 16 floats, without `JITFunction.run`."""
    import triton

    from tests.dry_cuda.kernel import double

    example = torch.zeros(16, device="cuda")
    kernel = double[(1,)](example, example, 16, LANES=32)
    assert isinstance(kernel, triton.compiler.CompiledKernel)
    hooks = (None, None, None)
    return lambda source, target, count: kernel.run(
        1, 1, 1, 0, kernel.function, kernel.packed_metadata, *hooks, source, target, count, 32
    )


@pytest.mark.parametrize("passed", [lambda t: t, torch.Tensor.data_ptr], ids=["tensor", "address"])
def test_a_kept_kernel_gives_values(kept_kernel, passed):
    source, target = torch.arange(32.0, device="cuda"), torch.zeros(32, device="cuda")
    with dry_cuda.calls() as log:
        kept_kernel(passed(source), passed(target), 16)
    assert target.tolist() == [*range(0, 32, 2), *[0] * 16]
    assert [c["call"] for c in log] == ["launch"]


def test_a_launch_that_breaks_the_kernels_specialization_is_refused(kept_kernel):
    source, target = torch.arange(32.0, device="cuda"), torch.zeros(32, device="cuda")
    with pytest.raises(RuntimeError, match="`source` divisible by 16"):
        kept_kernel(source[1:], target, 16)
    with pytest.raises(RuntimeError, match="`count` divisible by 16"):
        kept_kernel(source, target, 15)


def test_a_launch_of_an_unloaded_kernel_is_refused():
    import triton

    from tests.dry_cuda.kernel import double

    utils, x = triton.runtime.driver.active.utils, torch.zeros(16, device="cuda")
    if not hasattr(utils, "unload_module"):
        pytest.skip("this Triton never unloads a kernel")
    kernel = double[(1,)](x, x, 16, LANES=32)
    module, function, *_ = utils.load_binary(kernel.name, kernel.kernel, 0, x.get_device())
    launch = 1, 1, 1, 0, function, kernel.packed_metadata, None, None, None, x, x, 16, 32
    kernel.run(*launch)
    utils.unload_module(module)
    with pytest.raises(RuntimeError, match="Triton Error"):
        kernel.run(*launch)


def test_draws_follow_the_generators_state_when_it_is_swapped():
    default = torch.cuda.default_generators[torch.cuda.current_device()]
    other = torch.Generator("cuda").manual_seed(7)
    expected = torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(7))
    own, offset = default.graphsafe_get_state(), default.get_offset()
    default.graphsafe_set_state(other)
    drawn = torch.rand(4, device="cuda")
    default.graphsafe_set_state(own)
    assert torch.equal(drawn, expected)
    assert default.get_offset() == offset
    assert not torch.equal(torch.rand(4, device="cuda", generator=other), expected)
