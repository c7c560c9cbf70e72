"""Windows and macOS, as far as Linux can stand in for them."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

if sys.platform != "linux":
    pytest.skip("this is another system already", allow_module_level=True)

from tests import other_systems


def test_every_module_imports_and_a_loader_with_workers_runs():
    command = [sys.executable, "-m", "tests.other_systems"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    for system in other_systems.SYSTEMS:
        assert f"{system} shared buffers: off: " in done.stdout


@pytest.mark.parametrize(
    ("system", "code"),
    [
        ("win32", "from multiprocessing.reduction import DupFd"),
        ("win32", "import fcntl"),
        ("win32", "import signal; signal.SIGKILL"),
        ("win32", "import ctypes; ctypes.CDLL(None)"),
        ("darwin", "import os; os.sched_getaffinity(0)"),
        ("darwin", "import mmap; mmap.MADV_DONTDUMP"),
        ("darwin", "import ctypes; ctypes.CDLL(None).memfd_create"),
    ],
)
def test_a_linux_name_is_hidden_from_the_package_only(system, code):
    if not (child := os.fork()):  # as hiding cannot be undone
        try:
            os.environ[other_systems.VARIABLE] = system
            other_systems.hide_linux()
            exec(code, {"__name__": "elsewhere"})
            with pytest.raises((AttributeError, ImportError, TypeError)):
                exec(code, {"__name__": "prefetch.example"})
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
