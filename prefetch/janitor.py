"""Removes a process's temporary files after it has ended, even if a signal ended it.

A signal handler would change how the program behaves, so a small detached process does this. It
reads its tasks from a pipe, which closes once the program and its forked children are gone. That
process runs this file as a script, so it imports only the standard library.
"""

import functools
import io
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress


def after_exit(remove: Callable[..., object], path: str, *arguments: Hashable) -> None:
    """Have `remove(path, *arguments)` called if the absolute `path` outlives this process.

    `remove` must be importable. Repeating a call adds nothing. Where no janitor can start, as on
    Windows, this does nothing, so clean up at a normal exit too.
    """
    if os.name == "posix" and sys.executable and not getattr(sys, "frozen", False):
        with suppress(OSError):
            _send(os.getpid(), remove, path, arguments)


@functools.cache
def _send(
    process: int, remove: Callable[..., object], path: str, arguments: tuple[Hashable, ...]
) -> None:
    # An editable install's package is not on `sys.path`.
    folders = [*sys.path, os.path.dirname(os.path.dirname(__file__))]
    call = pickle.dumps(functools.partial(remove, path, *arguments))
    os.write(_start(process), pickle.dumps((path, [*map(os.path.abspath, folders)], call)))


@functools.cache
def _start(process: int) -> int:
    """Start the janitor of this process, and return the pipe to it."""
    read_end, write_end = os.pipe()
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            check=False,
        )
    except OSError:
        os.close(write_end)
        raise
    finally:
        os.close(read_end)
    return write_end


def _serve() -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # A scheduler signals every process of a job.
    if os.fork():  # so that the program has no child that it does not know of
        os._exit(0)
    received = sys.stdin.buffer.read()
    tasks = io.BytesIO(received)
    while tasks.tell() < len(received):
        path, sys.path[:], call = pickle.load(tasks)
        if os.path.lexists(path):
            with suppress(Exception):  # Nobody is left to tell, and other tasks may succeed.
                pickle.loads(call)()


if __name__ == "__main__":
    _serve()
