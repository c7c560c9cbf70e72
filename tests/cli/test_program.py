"""The program as a whole, in a process of its own."""

import contextlib
import os
import pty
import re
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
        [sys.executable, "-c", WITHOUT_EXTRAS, *arguments.split(), "--workers=0", "--batch-size=2"],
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
    assert "round 3 of 3" in text and "\x1b[1mThis machine feeds" in text
    assert text.count("not installed") == 5
    result = re.sub(r"\x1b\[[\d;]*m", "", text[text.index("This machine feeds") :])
    assert max(map(len, result.splitlines())) <= 80


READER_LEFT = """
import os, sys
from prefetch import cli

for arguments in (["cache", "."], ["cache", ".", "--json"], ["--help"]):
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    assert cli.main(arguments) == 0
"""


def test_a_pipe_may_close_early():
    """As `prefetch bench | head` does."""
    done = subprocess.run([sys.executable, "-c", READER_LEFT], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
