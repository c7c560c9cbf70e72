"""`prefetch run`: an unchanged script under `prefetch.enable`.

The script replaces this process, so its arguments, signals and exit status are its own. The
options reach it, and any rank that it launches, through the environment.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import asdict

from prefetch.cli import startup
from prefetch.cli.errors import BadInput
from prefetch.sizes import parse_size
from prefetch.vision.options import RUN_VARIABLE, Options

_DEVICE = r"auto|[a-z]+(:\d+)?"  # Only the script's torch can tell whether it is there.


def launch(flags: argparse.Namespace) -> int:
    """Become the script. Only on Windows does this return, with the script's exit status."""
    if flags.module:
        target = ["-m", *flags.module, *flags.script]  # argparse splits them at a "--"
    else:
        target = flags.script[1:] if flags.script[:1] == ["--"] else flags.script
    if not target:
        raise BadInput("run needs a script or -m MODULE, as in `prefetch run train.py`.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise BadInput("run needs PYTHONPATH and `site`. Start Python without -E, -I and -S.")
    if flags.device is not None and not re.fullmatch(_DEVICE, flags.device):
        raise BadInput(f"--device must be such as auto, cuda or cuda:1, not {flags.device!r}.")
    paths = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        RUN_VARIABLE: json.dumps(asdict(_options_in(flags)) | {"device": flags.device}),
        "PREFETCH_RUN_PROCESS": str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    command = [sys.executable, *_interpreter_flags(), *target]
    if os.name != "nt":
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # The script gets Ctrl-C from the console.
    return subprocess.call(command, env=environment)


def _options_in(flags: argparse.Namespace) -> Options:
    if flags.cache_dir is not None and (not flags.cache_dir or os.path.isfile(flags.cache_dir)):
        raise BadInput(f"--cache-dir must be a folder, and {flags.cache_dir!r} is not.")
    cache, size = flags.cache_dir or flags.cache, flags.cache_size
    if size is not None and not cache:
        raise BadInput("--cache-size has no effect without --cache or --cache-dir.")
    try:
        size = None if size is None else parse_size(size)
    except ValueError:
        raise BadInput(f"--cache-size must be a size such as 40GB, not {size!r}.") from None
    return Options(flags.fidelity, cache, size, flags.threads, flags.skip_unreadable)


def _interpreter_flags() -> list[str]:
    """Those that this Python was started with, such as torchrun's -u."""
    flags = sys.orig_argv[1 : max(len(sys.orig_argv) - len(sys.argv), 1)]
    if flags and re.fullmatch(r"-[a-zA-Z]*[mc]", flags[-1]):
        flags[-1] = flags[-1][:-1]
    return [flag for flag in flags if flag != "-"]
