"""The command line: parses the flags, and runs the module that is named after the command.

Except for `run.py`, each such module has `run`, which returns a JSON document, and `render`, which
yields that document's paragraphs and tables. One that can fail also has `exit_status`.

Neither this module nor `run.py` imports torch or NumPy. With OMP_PROC_BIND set, that would pin the
process to one core, and the script that replaces it would stay there.
"""

import argparse
import importlib
import json
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import NoReturn

from prefetch import __version__
from prefetch.cli.errors import BadInput

__all__ = ["main"]

LOADER_HELP = "your own loader: a function without arguments that returns it"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    try:
        options = parse(argv)
        command = importlib.import_module(f"{__name__}.{options.command}")
        if options.command == "run":
            return command.launch(options)
        from prefetch.cli import display  # which imports torch

        # The user's loader may print.
        with redirect_stdout(sys.stderr), warnings.catch_warnings(), display.progress() as announce:
            # The commands try a cache on any loader, and their output says if it applied.
            warnings.filterwarnings("ignore", "cache=.* has no effect")
            document = command.run(options, announce)
    except BadInput as error:
        print(f"prefetch: {error.line}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("prefetch: interrupted", file=sys.stderr)
        return 130
    with _ignoring_broken_pipe():
        if options.json:
            print(json.dumps(document, indent=2))
        else:
            display.show(command.render(document))
    return command.exit_status(document) if hasattr(command, "exit_status") else 0


@contextmanager
def _ignoring_broken_pipe() -> Iterator[None]:
    """Let a reader such as `head` close stdout early without an error."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. See `{self.prog} --help`.")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        with _ignoring_broken_pipe():  # flushes the text of --help
            pass
        super().exit(status, message)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="prefetch", description="Speed up and measure data loading.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        flags = commands.add_parser(
            name, help=summary, description=summary, allow_abbrev=name != "run"
        )
        if name in ("bench", "tune", "check"):
            flags.add_argument(
                "--device", help="such as cuda:1 or cpu (default: the best there is)"
            )
        if name != "run":
            flags.add_argument("--json", action="store_true", help="print JSON, not a table")
        return flags

    _add_run_flags(command("run", "Run an unchanged script, with every image DataLoader sped up."))

    bench = command("bench", "Measure the images a second with and without prefetch.optimize.")
    _add_workload_flags(bench)
    bench.add_argument("--rivals", action="store_true", help="add the other installed prefetchers")
    bench.add_argument("--rounds", type=_at_least(1), default=3, help="timed rounds (default: 3)")
    bench.add_argument(
        "--seconds", type=_seconds, default=1.5, help="timed for each row and round (default: 1.5)"
    )
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw the result")

    tune = command("tune", "Search for the best workers, prefetch_factor and depth.")
    _add_workload_flags(tune)
    tune.add_argument(
        "--budget", type=_seconds, default=60.0, metavar="SECONDS", help="(default: 60)"
    )

    check = command("check", "Test that optimize and PrefetchLoader give right batches here.")
    check.add_argument("--loader", metavar="MODULE:FUNCTION", help=LOADER_HELP)
    check.add_argument(
        "--batches",
        type=_at_least(1),
        default=8,
        help="how many of --loader to compare (default: 8)",
    )

    cache = command("cache", "Show what an image cache holds, or empty it.")
    cache.add_argument(
        "folder",
        type=Path,
        nargs="?",
        metavar="FOLDER",
        help="as passed to `optimize` (default: that of cache=True)",
    )
    cache.add_argument("--clear", action="store_true", help="delete its entries, and nothing else")
    return parser.parse_args(argv)


def _add_run_flags(flags: argparse.ArgumentParser) -> None:
    flags.add_argument(
        "--device",
        help="copy and normalize images there during the step: auto, cuda, cuda:1 and so on "
        "(default: batches stay on the CPU)",
    )
    flags.add_argument(
        "--fidelity",
        choices=("exact", "close", "draft"),
        default="exact",
        help="(default: exact, which gives the script's own batches)",
    )
    cache = flags.add_mutually_exclusive_group()
    cache.add_argument("--cache", action="store_true", help="keep decoded images for this run")
    cache.add_argument("--cache-dir", metavar="FOLDER", help="keep them for later runs too")
    flags.add_argument("--cache-size", metavar="SIZE", help="the cache's limit, such as 40GB")
    flags.add_argument(
        "--threads",
        type=_at_least(1),
        help="in each loading process (default: its share of the cores)",
    )
    flags.add_argument(
        "--skip-unreadable",
        type=_at_least(0),
        default=0,
        metavar="N",
        help="how many files may fail to read or decode (default: 0)",
    )
    flags.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    flags.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")


def _add_workload_flags(flags: argparse.ArgumentParser) -> None:
    data = flags.add_mutually_exclusive_group()
    data.add_argument(
        "--source", choices=("jpeg", "decoded", "detection"), help="generated data (default: jpeg)"
    )
    data.add_argument("--data", type=Path, metavar="DIR", help="a folder of images")
    data.add_argument("--loader", metavar="MODULE:FUNCTION", help=LOADER_HELP)
    flags.add_argument(
        "--recipe",
        choices=("basic", "randaugment", "multi-crop"),
        help="how image files are augmented (default: basic, a random resized crop and a flip)",
    )
    flags.add_argument(
        "--model",
        help="a torchvision classifier to train, or none (default: resnet18 on a GPU, else none)",
    )
    flags.add_argument("--batch-size", type=_at_least(1), help="(default: 128 on a GPU, else 16)")
    flags.add_argument("--size", type=_at_least(1), help="the side of an image (default: 224)")
    flags.add_argument(
        "--workers",
        type=_at_least(0),
        help="(default: the cores, at most 16; half that with --model or data in memory)",
    )
    flags.add_argument(
        "--dtype",
        choices=("float32", "float16", "bfloat16"),
        help="of the images and of autocast (default: bfloat16 where CUDA has it, else float32)",
    )
    flags.add_argument(
        "--channels-last",
        action=argparse.BooleanOptionalAction,
        help="the layout of images and model (default: on CUDA only)",
    )


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return count


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
