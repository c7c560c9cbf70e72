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
from multiprocessing.util import Finalize, register_after_fork

from torch.utils.data import get_worker_info

from prefetch.cli import startup
from prefetch.cli.errors import BadInput
from prefetch.vision.cache.machine import parse_size
from prefetch.vision.scope import Record, Scope
from prefetch.vision.setup import Options

_OPTIONS = "PREFETCH_RUN"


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
    paths = [os.path.dirname(startup.__file__), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        _OPTIONS: json.dumps(asdict(_options_in(flags))),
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


def enable_from_environment() -> None:
    """Called in the script's process, as its first DataLoader starts."""
    if _OPTIONS in os.environ and get_worker_info() is None:
        scope = Scope(Options(**json.loads(os.environ[_OPTIONS]))).open(outermost=True)
        _summarize_at_exit(scope)
        register_after_fork(scope, _summarize_at_exit)


def _summarize_at_exit(scope: Scope) -> None:
    """Unlike atexit, this also runs in a rank that multiprocessing has started."""
    Finalize(None, _summarize, (scope, scope.records[:]), exitpriority=0)


def _summarize(scope: Scope, inherited: list[Record]) -> None:
    records = [record for record in scope.records if record not in inherited]
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    texts = dict.fromkeys(f"prefetch{rank}: {_describe(record)}\n" for record in records)
    sys.stderr.write("".join(texts))  # in one piece, as the ranks share the stream


def _describe(record: Record) -> str:
    if record.setup is None:
        return f"{record.name}: left alone, as its code names no image library."
    share = record.waiting / ((record.waiting + record.working) or 1)
    rows = record.setup.paths()
    del rows["normalization"]  # Batches stay on the CPU.
    if files := record.setup.totals.unreadable_files():
        rows["unreadable"] = f"{len(files)} skipped: {', '.join(files)}"
    title = f"{record.name}: {record.batches} batches, and the loop waited {share:.0%} of the time."
    return "\n".join([title, *(f"  {n.replace('_', ' '):<12}{text}" for n, text in rows.items())])
