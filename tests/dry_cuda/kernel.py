"""A Triton kernel for test_driver.py."""

import triton
import triton.language as tl


@triton.jit
def double(source, target, count, LANES: tl.constexpr):
    lane = tl.arange(0, LANES)
    tl.store(target + lane, tl.load(source + lane, lane < count) * 2, lane < count)
