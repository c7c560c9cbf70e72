"""The program as a whole, in a process of its own."""

import contextlib
import os
import pty
import re
import subprocess
import sys

from tests.support import ROOT

EXTRAS = "matplotlib timm spdl torchdata torchtnt accelerate transformers lightning tqdm numba"
PROGRAM = f"""
import os, runpy, sys
sys.modules.update(dict.fromkeys({EXTRAS.split()}))
try:
    runpy.run_module("prefetch", run_name="__main__")
except SystemExit as exit:
    assert exit.code == 0

# The reader leaves early, as in `prefetch bench | head`.
from prefetch import cli
for arguments in (["cache", "."], ["cache", ".", "--json"], ["--help"]):
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)
    sys.stdout = open(1, "w", closefd=False)
    assert cli.main(arguments) == 0
"""


def test_on_a_terminal_without_the_extras_and_then_on_a_closed_pipe():
    arguments = "bench --device cpu --rivals --source decoded --model none --size 8 --seconds 0.005"
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "80", "NO_COLOR": "", "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *arguments.split(), "--workers=0", "--batch-size=2"],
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
    assert process.wait() == 0 and "BrokenPipe" not in text, text
    assert "round 3 of 3" in text and "\x1b[1mThis machine feeds" in text
    assert text.count("not installed") == 5
    result = re.sub(r"\x1b\[[\d;]*m", "", text[text.index("This machine feeds") :])
    assert max(map(len, result.splitlines())) <= 80
