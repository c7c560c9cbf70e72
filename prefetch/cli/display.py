"""Tables and progress: styled on a terminal, plain text in a pipe."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

# Takes what is about to run, and the share of the work that is done.
Announce = Callable[[str, float], None]
Cell = str | Text


def _console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # a pipe gets each record on one line
    return Console(width=width, markup=False, highlight=False, emoji=False)


def _print(console: Console, content: Cell | Table, **options: Any) -> None:
    # Through `print`, as rich would exit with status 1 if the reader has closed the pipe.
    with console.capture() as captured:
        console.print(content, **options)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def say(text: str = "", style: str = "") -> None:
    """One line that is never broken, so that it can be pasted."""
    _print(_console(), text, style=style, soft_wrap=True)


def paragraph(text: str, style: str = "") -> None:
    _print(_console(), text, style=style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, numbers: Iterable[int] = ()
) -> None:
    """The columns at `numbers` are set flush right. Empty headings are left out."""
    console = _console()
    lines = box.SIMPLE_HEAD if console.is_terminal else None
    grid = Table(
        box=lines,
        show_header=any(headings),
        show_edge=False,
        pad_edge=False,
        collapse_padding=lines is not None,
    )
    for index, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if index in numbers else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    _print(console, grid)


@contextmanager
def until_the_pipe_closes() -> Iterator[None]:
    """A reader such as `head` may stop reading, which is no error."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit


@contextmanager
def progress() -> Iterator[Announce]:
    # Drawn only when told to: a thread that redraws would take time from the loop being timed.
    bar = Progress(
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=1.0)
    if not sys.stderr.isatty():
        yield lambda text, done: None
        return
    with bar:
        yield lambda text, done: bar.update(task, description=text, completed=done, refresh=True)
