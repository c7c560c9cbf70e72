"""How kernels are compiled, shared, loaded and probed.

The tests compile a module of one short loop, in a package beside a copy of the compiler.
"""

import ctypes
import fcntl
import importlib
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time

import numpy as np
import psutil
import pytest

import prefetch
from prefetch.compiled import loops, sources, store
from prefetch.compiled.registry import registry
from prefetch.compiled.store import COMPILING
from tests.compiled.support import fresh_kernels, ready

pytest.importorskip("numba")

MODULE = "prefetch.toy.tiny"
TINY = """
import os

import numpy as np

from prefetch.compiled.loops import IN_COMPILER, kernel, loop
from prefetch.compiled.vectors import bits, load
from prefetch.toy import Values, constants

LANES = constants.LANES
if IN_COMPILER:
    with open(os.environ["STARTS"], "a") as starts:
        print(os.getpid(), file=starts)
    exec(os.environ.get("IN_COMPILER", ""))


@loop("int64(uint8[:], int64)")
def nonzero(values: Values | None, start):
    return bits(load(values, start, LANES) > 0)


@kernel("tiny", probe=lambda: tiny(np.arange(4, dtype=np.uint8), 0) == 14)
def tiny(values, start):
    return nonzero(values, start)
"""
FILES = {
    "__init__.py": "import torch",
    "toy/__init__.py": "import torch\nValues = torch.Tensor",
    "toy/tiny.py": TINY,
    "toy/constants.py": "from prefetch.toy.widths import (\n    LANES,\n)",
    "toy/widths.py": "LANES = 4",
    "toy/unused.py": "",
}


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Declares the kernel "tiny", with an empty cache. Returns a function that lists compilers."""
    top = tmp_path / "prefetch"
    shutil.copytree(sources.ROOT / "prefetch/compiled", top / "compiled")
    (top / "toy").mkdir()
    for name, source in FILES.items():
        (top / name).write_text(source)
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    monkeypatch.setattr(prefetch, "__path__", [*prefetch.__path__, str(top)])
    monkeypatch.setattr(registry, "modules", [MODULE])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    record = tmp_path / "starts"
    record.touch()
    with fresh_kernels(XDG_CACHE_HOME=tmp_path / "cache", STARTS=record):
        importlib.import_module(MODULE)
        yield lambda: [int(pid) for pid in record.read_text().split()]
        monkeypatch.undo()
        del prefetch.toy, loops.KERNELS["tiny"], loops.LOOPS[MODULE]
    for name in [name for name in sys.modules if name.startswith("prefetch.toy")]:
        del sys.modules[name]


def code_file():
    return registry.store.path(MODULE, sources.digest(sources.read(MODULE)))


def until(condition):
    while not (result := condition()):
        time.sleep(0.02)
    return result


def poll_as_a_worker_does():
    until(lambda: registry["tiny"] != COMPILING)
    sys.exit(registry["tiny"](np.ones(4, np.uint8), 0))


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
    registry.prepare_fork()
    assert sys.modules[MODULE].tiny(np.ones(4, np.uint8), 0) == 15
    assert len(starts()) == 1
    assert dict(os.environ) == environment

    code_file().write_bytes(code_file().read_bytes()[100:])
    assert registry.store.read(MODULE, sources.digest(sources.read(MODULE))) is None


def test_nothing_waits_for_a_compiler_and_a_killed_one_is_replaced(starts, monkeypatch):
    monkeypatch.setenv("IN_COMPILER", "import time; time.sleep(200)")
    children = psutil.Process().children(recursive=True)
    assert registry["tiny"] == COMPILING
    (compiler,) = until(starts)
    try:
        registry.prepare_fork()
        assert registry["tiny"] == COMPILING
        assert set(psutil.Process().children(recursive=True)) <= set(children)
        assert psutil.Process(compiler).nice() == min(psutil.Process().nice() + 10, 19)
        assert os.getsid(compiler) == os.getsid(0) and os.getpgid(compiler) != os.getpgid(0)
    finally:
        monkeypatch.delenv("IN_COMPILER")
        os.kill(compiler, signal.SIGKILL)
    assert callable(ready("tiny"))
    assert len(starts()) == 2


def test_a_compiler_that_is_always_killed_is_not_started_for_ever(starts, monkeypatch):
    monkeypatch.setattr(store, "_MAX_STARTS", 2)
    monkeypatch.setenv("IN_COMPILER", "os.kill(os.getpid(), 9)")
    assert "stopped before it finished" in registry.wait("tiny")["tiny"]
    with fresh_kernels():
        assert "stopped before it finished" in registry["tiny"]
    assert len(starts()) == 2


def test_hosts_that_do_not_see_each_others_locks(starts, monkeypatch):
    monkeypatch.setattr(store, "_MAX_STARTS", 1)
    with monkeypatch.context() as patch:
        uname = os.uname()
        patch.setattr(os, "uname", lambda: os.uname_result((uname[0], "other", *uname[2:])))
        patch.setattr(store, "try_lock", lambda descriptor: True)
        patch.setenv("IN_COMPILER", "import time; time.sleep(200)")
        assert registry["tiny"] == COMPILING
    (other,) = until(starts)
    try:
        assert callable(ready("tiny"))
    finally:
        os.kill(other, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_without_executable_memory_no_code_is_run(starts):
    def deny_and_ask():
        set_mdwe, refuse_exec_gain = 65, 1
        if ctypes.CDLL(None).prctl(set_mdwe, *map(ctypes.c_ulong, (refuse_exec_gain, 0, 0, 0))):
            sys.exit(77)
        registry.reset()
        registry.prepare_fork()
        assert registry["tiny"] == "this process is denied executable memory"

    ready("tiny")
    (child := multiprocessing.get_context("fork").Process(target=deny_and_ask)).start()
    child.join()
    if child.exitcode == 77:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert child.exitcode == 0


def test_a_failure_is_reported_and_the_same_job_tries_again_later(starts, tmp_path, monkeypatch):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path), *sys.path])
        assert "Numba needs an older NumPy" in registry.wait("tiny")["tiny"]
    assert "Numba needs an older NumPy" in registry.wait("tiny")["tiny"]
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 700)
    assert callable(ready("tiny"))


def test_prepare_fork_starts_no_compiler(starts):
    registry.prepare_fork()
    assert not list(registry.store.folder.iterdir())


def test_without_numba(starts, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert registry["tiny"] == "Numba is not installed"


def test_code_that_needs_numbas_runtime_is_refused(starts):
    source = sources.file_of(MODULE)
    source.write_text(TINY.replace("    return bits(", "    print(start)\n    return bits("))
    assert "only Numba's process has" in registry.wait("tiny")["tiny"]


def test_code_is_not_stored_under_the_name_of_other_source(starts):
    registry.prepare_fork()
    (sources.file_of(MODULE)).write_text(TINY.replace("> 0", "> 1"))
    assert "source has changed" in registry.wait("tiny")["tiny"]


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


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import prefetch.toy.unused", "import prefetch.toy.unused at the top"),
        ("lanes = 4 if Values == 1 else 8", "cannot depend on prefetch.toy.Values"),
        ("import torch", "import of torch halted"),
    ],
)
def test_code_cannot_depend_on_what_its_name_does_not_cover(starts, monkeypatch, code, reason):
    monkeypatch.setenv("IN_COMPILER", code)
    assert reason in registry.wait("tiny")["tiny"]


def test_the_name_follows_the_source_its_imports_and_the_processor(starts, monkeypatch):
    def name_after_editing(module):
        with open(sources.file_of(f"prefetch.{module}"), "a") as source:
            source.write("\n# edited\n")
        return code_file()

    names = [code_file()]
    assert name_after_editing("toy.unused") == names[0]
    used = "toy.tiny", "toy.constants", "toy.widths", "compiled.vectors", "compiled.compiler"
    names += map(name_after_editing, used)
    with fresh_kernels(NUMBA_CPU_NAME="generic"):
        names.append(code_file())
        uname = os.uname()
        monkeypatch.setattr(os, "uname", lambda: os.uname_result((*uname[:4], "another")))
        names.append(code_file())
    assert len(set(names)) == 8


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
    assert registry.store.folder == tmp_path / f"prefetch-kernels-{os.getuid()}"


def test_without_any_folder(starts, tmp_path):
    (tmp_path / "cache").touch()
    (tmp_path / f"prefetch-kernels-{os.getuid()}").touch()
    assert "Set XDG_CACHE_HOME" in registry["tiny"]
