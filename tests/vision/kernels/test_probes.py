"""Each kernel proves itself against its operation's reference."""

import subprocess
import sys
from pathlib import Path

import pytest

from prefetch.compiled.loops import Loop
from prefetch.vision import kernels, plan
from prefetch.vision.kernels import resize
from prefetch.vision.kernels.probing import probe_pixels
from tests.compiled.support import fresh_kernels, ready


def test_every_kernel_passes_its_probe_without_importing_numba():
    script = """
import sys
import prefetch
from prefetch.vision import kernels
assert not {"numba", "llvmlite"} & set(sys.modules)
assert kernels.wait() == {}, kernels.wait()
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[3])


def test_an_operation_without_a_kernel():
    assert kernels.find(plan.Crop) == "there is no kernel for it"


def test_the_probe_notices_the_other_order_of_passes(monkeypatch):
    monkeypatch.setattr(resize, "_PILLOW_13", not resize._PILLOW_13)
    with fresh_kernels():
        assert "differs" in kernels.wait(plan.Resize)[plan.Resize]


@pytest.mark.parametrize("kind", [plan.Resize, plan.Affine])
@pytest.mark.parametrize(("fault", "reason"), [(1, "differs"), (None, "raised")])
def test_the_probe_turns_off_a_broken_kernel(kind, fault, reason, monkeypatch):
    def call_and_spoil(self, pixels, result, *arguments):
        outcome = self.func(pixels, result, *arguments)
        result.flat[0] ^= fault
        return outcome

    monkeypatch.setattr(Loop, "__call__", call_and_spoil)
    with fresh_kernels():
        assert reason in kernels.wait(kind)[kind]
        assert reason in kernels.find(kind)


def test_finding_and_running_a_resize_is_one_python_call():
    pixels, operation = probe_pixels(3), plan.Resize((20, 20), 2, None, (0, 0, 20, 20))
    ready(plan.Resize)(pixels, operation)
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        kernels.find(plan.Resize)(pixels, operation)
    finally:
        sys.setprofile(None)
    assert calls == ["resize"]
