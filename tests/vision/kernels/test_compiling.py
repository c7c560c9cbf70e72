"""How kernels are compiled, shared, loaded and probed.

Most tests compile a module of one short loop, which lives in a copy of the kernels' package.
"""

import fcntl
import importlib
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from prefetch.vision import kernels, plan
from prefetch.vision.kernels import compiling, loops, resize
from tests.vision.kernels.support import fresh_kernels, ready

MODULE = f"{kernels.__name__}.tiny"
TINY = """
import os

import numpy as np

from prefetch.vision.kernels.loops import IN_COMPILER, kernel, loop
from prefetch.vision.kernels.vectors import bits, load

if IN_COMPILER:
    with open(os.environ["STARTS"], "a") as starts:
        print(os.getpid(), file=starts)
    exec(os.environ.get("IN_COMPILER", ""))


@loop("int64(uint8[:], int64)")
def nonzero(values, start):
    return bits(load(values, start, 4) > 0)


@kernel("tiny", probe=lambda: tiny(np.arange(4, dtype=np.uint8), 0) == 14)
def tiny(values, start):
    return nonzero(values, start)
"""


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Declares the kernel "tiny", with an empty cache. Returns a function that lists compilers."""
    kernels._declared()
    package = tmp_path / "prefetch/vision/kernels"
    shutil.copytree(compiling._HERE, package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(Path(plan.__file__).parent, package.parent / "plan")
    for module in compiling._HERE.parent.glob("*.py"):
        shutil.copy(module, package.parent)
    shutil.copy(compiling._HERE.parents[1] / "forking.py", package.parents[1])
    (package / "tiny.py").write_text(TINY)
    monkeypatch.setattr(compiling, "_HERE", package)
    monkeypatch.setattr(compiling, "sources", compiling.sources.__wrapped__)
    monkeypatch.setattr(kernels, "__path__", [str(package)])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    record = tmp_path / "starts"
    record.touch()
    with fresh_kernels(XDG_CACHE_HOME=tmp_path / "cache", STARTS=record):
        importlib.import_module(MODULE)
        yield lambda: [int(pid) for pid in record.read_text().split()]
    del sys.modules[MODULE], loops.KERNELS["tiny"], loops.LOOPS[MODULE]


def until(condition):
    while not (result := condition()):
        time.sleep(0.02)
    return result


def poll_as_a_worker_does():
    until(lambda: kernels.find("tiny") != compiling.COMPILING)
    sys.exit(kernels.find("tiny")(np.ones(4, np.uint8), 0))


def test_workers_share_one_compiler_and_pick_up_its_code(starts, monkeypatch):
    for name, value in {"NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": "/nowhere"}.items():
        monkeypatch.setenv(name, value)
    environment = dict(os.environ)
    workers = [
        multiprocessing.get_context("fork").Process(target=poll_as_a_worker_does) for _ in range(3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [15] * 3
    kernels.prepare_fork()
    assert sys.modules[MODULE].tiny(np.ones(4, np.uint8), 0) == 15
    assert len(starts()) == 1
    assert dict(os.environ) == environment

    path = compiling._path(MODULE)
    path.write_bytes(path.read_bytes()[100:])
    assert compiling._read(path) is None


def test_nothing_waits_for_a_compiler_and_a_killed_one_is_not_restarted(starts, monkeypatch):
    monkeypatch.setenv("IN_COMPILER", "import time; time.sleep(200)")
    children = psutil.Process().children(recursive=True)
    assert kernels.find("tiny") == compiling.COMPILING
    (compiler,) = until(starts)
    try:
        kernels.prepare_fork()
        assert kernels.find("tiny") == compiling.COMPILING
        assert set(psutil.Process().children(recursive=True)) <= set(children)
        assert psutil.Process(compiler).nice() == min(psutil.Process().nice() + 10, 19)
        assert os.getsid(compiler) == os.getsid(0) and os.getpgid(compiler) != os.getpgid(0)
    finally:
        os.kill(compiler, signal.SIGKILL)
    assert "stopped before it finished" in kernels.wait("tiny")["tiny"]
    with fresh_kernels():
        assert "stopped before it finished" in kernels.find("tiny")
    assert starts() == [compiler]


def test_a_failure_is_reported_and_a_later_run_tries_again(starts, tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path), *sys.path])
        assert "Numba needs an older NumPy" in kernels.wait("tiny")["tiny"]
    os.utime(compiling._path(MODULE).with_suffix(".log"), (0, 0))
    with fresh_kernels():
        assert callable(ready("tiny"))


def test_prepare_fork_starts_no_compiler(starts):
    kernels.prepare_fork()
    assert not list(compiling._folder().iterdir())


def test_without_numba(starts, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert kernels.find("tiny") == "Numba is not installed"


def test_code_that_needs_numbas_runtime_is_refused(starts):
    source = compiling._HERE / "tiny.py"
    source.write_text(TINY.replace("    return bits(", "    print(start)\n    return bits("))
    assert "only Numba's process has" in kernels.wait("tiny")["tiny"]


def test_code_is_not_stored_under_the_name_of_other_source(starts):
    compiling._path(MODULE)
    (compiling._HERE / "tiny.py").write_text(TINY.replace("> 0", "> 1"))
    assert "source has changed" in kernels.wait("tiny")["tiny"]


def test_bounds_checks_cover_vectors_and_arguments_are_checked(starts, monkeypatch):
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    tiny, values = ready("tiny"), np.ones(20, np.uint8)[5:15]
    for view, allowed in [(values, (0, 6)), (values[::-1], (-9, -3))]:
        assert [tiny(view, start) for start in allowed] == [15, 15]
        for start in (allowed[0] - 1, allowed[1] + 1):
            with pytest.raises(IndexError):
                tiny(view, start)
    references = sys.getrefcount(values)
    for arguments in [
        (values[None], 0),
        (values.astype(int), 0),
        (None, 0),
        (values, 0.5),
        (values,),
    ]:
        with pytest.raises(TypeError):
            sys.modules[MODULE].nonzero(*arguments)
    del arguments
    assert sys.getrefcount(values) == references


def test_the_name_follows_the_source_its_imports_and_the_processor(starts):
    def name_after_editing(file):
        with open(compiling._HERE / file, "a") as source:
            source.write("# edited\n")
        return compiling.file_name(MODULE)

    names = [compiling.file_name(MODULE)]
    assert name_after_editing("resize.py") == names[0]
    names += [name_after_editing(file) for file in ("tiny.py", "vectors.py", "compiler.py")]
    with fresh_kernels(NUMBA_CPU_NAME="another"):
        names.append(compiling.file_name(MODULE))
    assert len(set(names)) == 5


@pytest.mark.parametrize("fault", ["unwritable", "open to others", "without locks"])
def test_an_unfit_cache_folder_gives_way_to_a_temporary_one(starts, tmp_path, monkeypatch, fault):
    folder = tmp_path / "cache/prefetch/kernels"
    if fault == "unwritable":
        (tmp_path / "cache").touch()  # Permissions would not stop root.
    elif fault == "open to others":
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    else:
        errors = [OSError("not implemented")]

        def flock(*_):
            if errors:
                raise errors.pop()

        monkeypatch.setattr(fcntl, "flock", flock)
    assert compiling._folder() == tmp_path / f"prefetch-kernels-{os.getuid()}"


def test_without_any_folder(starts, tmp_path):
    (tmp_path / "cache").touch()
    (tmp_path / f"prefetch-kernels-{os.getuid()}").touch()
    assert "Set XDG_CACHE_HOME" in kernels.find("tiny")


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
        outcome = self.call(pixels, result, *arguments)
        result.flat[0] ^= fault
        return outcome

    monkeypatch.setattr(loops.Loop, "__call__", call_and_spoil)
    with fresh_kernels():
        assert reason in kernels.wait(kind)[kind]
        assert reason in kernels.find(kind)
