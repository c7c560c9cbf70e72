"""What the commands print: text, tables, progress, and the header of a JSON document."""

import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from prefetch import __version__
from prefetch.device import device_module, has_streams
from prefetch.limits import cores

# Takes what is about to run, and the share of the work that is done.
Announce = Callable[[str, float], None]
Cell = str | Text
Document = dict[str, Any]


def _console() -> Console:
    width = None if sys.stdout.isatty() else 1000  # a pipe gets each record on one line
    return Console(width=width, markup=False, highlight=False, emoji=False)


def _print(console: Console, content: Cell | Table, **options: Any) -> None:
    # Rich exits with status 1 if its own write or flush finds the pipe closed, so leave it neither.
    with console.capture() as captured:
        console.print(content, **options)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n", flush=True)


def say(text: str = "", style: str = "") -> None:
    """Print one line without wrapping it, so that it can be pasted."""
    _print(_console(), text, style=style, soft_wrap=True)


def paragraph(text: str, style: str = "") -> None:
    _print(_console(), text, style=style)


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, numbers: Iterable[int] = ()
) -> None:
    """Print a table, with the columns at `numbers` aligned right."""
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


def header(format: str, version: int, device: torch.device) -> Document:
    """The fields that a JSON document starts with."""
    name = getattr(device_module(device), "get_device_name", None) if has_streams(device) else None
    return {
        "format": format,
        "version": version,
        "date": datetime.now(UTC).date().isoformat(),
        "versions": {
            "prefetch": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            **{package: version_of(package) for package in ("torchvision", "triton", "numpy")},
        },
        "hardware": {
            "device": str(device),
            "device_name": name(device) if name else _processor(),
            "cpu": _processor(),
            "cores": cores(),
            "system": f"{platform.system()} {platform.machine()}",
        },
    }


def hardware_label(document: Document) -> str:
    return "{device} ({device_name}, {cores} CPU cores)".format_map(document["hardware"])


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
