"""The part of `prefetch run` that works inside the script: its scope, and the summary at exit."""

import atexit
import json
import os
import pkgutil
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.util import Finalize, register_after_fork

from torch.utils.data import get_worker_info

from prefetch import vision
from prefetch.device import get_device, has_streams
from prefetch.vision.attach.scope import LoaderSummary, Scope
from prefetch.vision.options import RUN_VARIABLE, Options
from prefetch.vision.report import FLOATS_ON_CPU


def enable_from_environment() -> None:
    """Called in the script's process, as its first DataLoader starts."""
    if RUN_VARIABLE in os.environ and get_worker_info() is None:
        options = json.loads(os.environ[RUN_VARIABLE])
        device = options.pop("device")
        scope = Scope(Options(**options), device=device).open(outermost=True)
        _summarize_at_exit(scope)
        atexit.register(_say_if_unused, scope)
        register_after_fork(scope, _summarize_at_exit)


def import_everything() -> None:
    """Import now what loading would import at its first use."""
    modules = pkgutil.walk_packages(vision.__path__, f"{vision.__name__}.")
    # The kernels' modules import Numba, which only the compiler's process needs.
    ours = [module.name for module in modules if ".kernels." not in module.name]
    for name in (*ours, "simplejpeg", "llvmlite.binding"):
        with suppress(ImportError):  # The code that needs it reports that.
            import_module(name)


def _say_if_unused(scope: Scope) -> None:
    if not scope.summaries:
        print("prefetch: run did nothing, as the script calls prefetch itself.", file=sys.stderr)


def _summarize_at_exit(scope: Scope) -> None:
    """Unlike atexit, this also runs in a rank that multiprocessing has started."""
    Finalize(None, _summarize, (scope, scope.summaries[:]), exitpriority=0)


def _summarize(scope: Scope, inherited: list[LoaderSummary]) -> None:
    summaries = [summary for summary in scope.summaries if summary not in inherited]
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    texts = dict.fromkeys(f"prefetch{rank}: {_describe(summary)}\n" for summary in summaries)
    sys.stderr.write("".join(texts))  # in one piece, as the ranks share the stream


def _has_accelerator() -> bool:
    try:
        return has_streams(get_device())
    except ValueError:  # There are more ranks than devices.
        return False


def _describe(summary: LoaderSummary) -> str:
    files = summary.attachment.totals.unreadable_files()
    if not summary.attachment.has_images and not files:
        return f"{summary.name}: left alone, as no image was met in it."
    share = summary.waiting / ((summary.waiting + summary.working) or 1)
    rows = {name: str(state) for name, state in summary.attachment.paths().items()}
    if not summary.side_stream:
        del rows["normalization"]  # Batches stay on the CPU.
        if summary.attachment.totals.has_counted(FLOATS_ON_CPU) and _has_accelerator():
            rows["side_stream"] = "off: pass --device auto, to copy and normalize during the step"
    elif summary.attachment.paths()["normalization"].share:
        rows["side_stream"] = f"on: {summary.side_stream}"
    if files:
        rows["unreadable"] = f"{len(files)} skipped: {', '.join(files)}"
    title = (
        f"{summary.name}: {summary.batches} batches, and the loop waited {share:.0%} of the time."
    )
    return "\n".join([title, *(f"  {n.replace('_', ' '):<15}{text}" for n, text in rows.items())])
