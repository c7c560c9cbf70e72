"""What the commands print: text, tables, progress, and the header of a JSON document."""

import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console, Group
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from prefetch import __version__
from prefetch.device import device_module, has_streams
from prefetch.limits import cores

# Takes what is about to run, and the share of the work that is done.
Announce = Callable[[str, float], None]
Cell = str | Text
Block = str | Text | Table
Document = dict[str, Any]


def show(blocks: Iterable[Block]) -> None:
    """Print the blocks, with an empty line after each but the last."""
    width = None if sys.stdout.isatty() else 1000  # a pipe gets each record on one line
    console = Console(width=width, markup=False, highlight=False, emoji=False)
    spaced = [part for block in blocks for part in (block, "")][:-1]
    # Rich exits with status 1 if its own write or flush finds the pipe closed, so leave it neither.
    with console.capture() as captured:
        console.print(Group(*spaced), crop=False)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")


def unwrapped(text: str, style: str = "") -> Text:
    """A text whose lines stay whole, so that they can be pasted."""
    return Text(text, style, no_wrap=True, overflow="ignore")


def table(
    headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, numbers: Iterable[int] = ()
) -> Table:
    """A table with the columns at `numbers` aligned right."""
    lines = box.SIMPLE_HEAD if sys.stdout.isatty() else None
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
    return grid


def paths_table(headings: Sequence[str], paths: Mapping[str, str]) -> Table:
    return table(headings, [(name.replace("_", " "), state) for name, state in paths.items()])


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
    with bar if sys.stderr.isatty() else nullcontext():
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
