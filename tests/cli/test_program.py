"""The program as a whole, in a process of its own."""

import contextlib
import os
import pty
import subprocess
import sys

from tests.support import ROOT

EXTRAS = "matplotlib timm spdl torchdata torchtnt accelerate transformers lightning tqdm"
WITHOUT_EXTRAS = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({EXTRAS.split()}))
runpy.run_module("prefetch", run_name="__main__")
"""


def test_on_a_terminal_with_only_the_required_packages():
    arguments = "bench --device cpu --rivals --source decoded --model none --size 8 --seconds 0.005"
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "", "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [sys.executable, "-c", WITHOUT_EXTRAS, *arguments.split(), "--workers", "0"],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # how Linux says that the other end is closed
        while chunk := os.read(screen, 65536):
            shown += chunk
    os.close(screen)
    text = shown.decode()
    assert process.wait() == 0, text
    assert "round 3 of 3" in text and "\x1b[1mprefetch bench on cpu" in text
    assert text.count("not installed") == 5
