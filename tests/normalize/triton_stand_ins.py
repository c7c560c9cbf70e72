"""Fixtures that run the Triton kernel without a GPU: in the interpreter, or only to compile it."""

import contextlib
import importlib.util
import mmap
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from prefetch.normalize import cuda

KERNEL = "prefetch.normalize.kernel"


def load_kernel(monkeypatch):
    """A private copy of the module, which `Normalize` and `Lookup` will launch."""
    pytest.importorskip("triton")
    spec = importlib.util.find_spec(KERNEL)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, KERNEL, module)
    monkeypatch.setattr(cuda.launcher, "failure", None)
    return module


def skip_unless_launches_are_replayed():
    if not pytest.importorskip(KERNEL).CAN_RELAUNCH:
        pytest.skip("launches are not replayed with this version of Triton")


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with language_restored():
        yield load_kernel(monkeypatch)


@contextlib.contextmanager
def language_restored():
    """Triton 3.2's interpreter leaves its patches in place, and then nothing compiles."""
    tl = pytest.importorskip("triton.language")
    before = {owner: dict(vars(owner)) for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype)}
    yield
    for name in vars(tl.tensor).keys() - before[tl.tensor].keys():
        delattr(tl.tensor, name)
    for owner, attributes in before.items():
        for name, value in attributes.items():
            if vars(owner)[name] is not value:
                setattr(owner, name, value)


@pytest.fixture
def compile_for(monkeypatch, tmp_path):
    """`compile_for(arch)` makes launches compile as on that GPU, and collect the kernels."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    def compile_for(arch):
        driver = types.SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", arch, 32),
        )
        name = "active" if "active" in vars(triton.runtime.driver) else "_active"  # by version
        monkeypatch.setitem(vars(triton.runtime.driver), name, driver)
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        kernel, launched = load_kernel(monkeypatch).normalize_kernel, []
        run = kernel.run
        kernel.run = lambda *args, **options: launched.append(
            run(*args, **options | {"warmup": True})
        )
        return launched

    return compile_for


def assert_wide_stores_and_no_spills(compiled, folder):
    import triton

    assert re.findall(r"st\.global\S*", compiled.asm["ptx"]) == ["st.global.v4.b32"] * 3
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(compiled.asm["cubin"])
    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    command = [cuobjdump, "--dump-resource-usage", cubin]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"STACK:0 SHARED:\d+ LOCAL:0", usage), usage
    assert compiled.metadata.shared == 0


def mapped(count, pixels, dtype, interleaved):
    """Shape (count, 3, pixels), in memory that costs nothing until it is touched."""
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, count * 3 * pixels * dtype.itemsize, flags=flags)
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat.view(count, -1, 3).mT if interleaved else flat.view(count, 3, -1)


def run_last_program(module, source, target, table, blocks):
    from triton.runtime.interpreter import interpreter_builder as builder

    options = module.settings(source, target, table, blocks)
    last = blocks.images * -(-blocks.pixels // options["TILE"]) - 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            builder, "set_grid_idx", lambda *_: vars(builder).update(grid_idx=(last, 0, 0))
        )
        module.normalize_kernel[(1,)](source, target, table, blocks.pixels, **options)
