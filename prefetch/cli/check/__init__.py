"""`prefetch check`: do PrefetchLoader and `optimize` give right batches on this machine?"""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from rich.text import Text

from prefetch.cli import display, sources
from prefetch.cli.check import streams, values
from prefetch.cli.display import Document
from prefetch.cli.errors import Skipped, WrongResult, describe, without_folders

VERSION = 2  # 1 had no status "inconclusive"
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow", "inconclusive": "yellow"}


def run(options: Namespace) -> Document:
    paths: dict[str, str] = {}
    bandwidth: dict[str, float] = {}
    device = sources.choose_device(options.device)
    checks = _checks(options, device, paths, bandwidth)
    # First, as a fault on the device can make every later call fail.
    document = display.header("prefetch-check", VERSION, device)
    results = []
    with display.progress() as announce:
        for done, (name, check) in enumerate(checks.items()):
            announce(name, done / len(checks))
            status, detail = _attempt(check)
            results.append({"name": name, "status": status, "detail": without_folders(detail)})
    return document | {"paths": paths, "copy_gigabytes_per_second": bandwidth, "checks": results}


def _checks(
    options: Namespace, device: torch.device, paths: dict[str, str], bandwidth: dict[str, float]
) -> dict[str, Callable[[], str]]:
    """The checks by name. One that passes returns what it found. Some fill in the two dicts."""
    source = sources.users_source(options.loader) if options.loader else None
    wanted = source.first(options.batches) if source else []

    def on_users_loader(check: Callable[..., str]) -> str:
        if source is None:
            raise Skipped("name it with --loader")
        return check(device, source, wanted, options.batches)

    return {
        "loader with workers": partial(values.loader_with_workers, device, paths),
        "normalization": partial(values.normalization, device),
        "Triton kernel": partial(values.triton_kernel, device),
        "race: late side stream": partial(
            streams.with_control, streams.late_side_stream, streams.without_the_wait, device
        ),
        "race: late consumer": partial(
            streams.with_control, streams.late_consumer, streams.without_record_stream, device
        ),
        "copy bandwidth": partial(streams.copy_bandwidth, device, bandwidth),
        "image kernels": values.image_kernels,
        "table lookup": partial(values.table_lookup, device),
        "optimize": partial(values.own_recipes, device, paths),
        "cache": partial(values.own_recipes_cached, device, paths),
        "your loader": partial(on_users_loader, values.wrapped),
        "your loader, optimized": partial(on_users_loader, values.optimized),
        "your loader, cached": partial(on_users_loader, values.cached),
    }


def _attempt(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "passed", check()
    except Skipped as reason:
        return "skipped", str(reason)
    except streams.Inconclusive as reason:
        return "inconclusive", str(reason)
    except WrongResult as reason:
        return "failed", str(reason)
    except Exception as error:
        return "failed", describe(error)


def show(document: Document) -> None:
    checks = document["checks"]
    display.say(f"prefetch check on {display.hardware_label(document)}", "bold")
    display.say(", ".join(f"{name} {v}" for name, v in document["versions"].items() if v))
    display.say()
    paths = [(name.replace("_", " "), state) for name, state in document["paths"].items()]
    display.table(["path", "state"], paths)
    display.say()
    display.table(
        ["check", "result", "detail"],
        [(c["name"], Text(c["status"], _STYLES[c["status"]]), c["detail"]) for c in checks],
    )
    counts = Counter(passed=0, failed=0, skipped=0)
    counts.update(check["status"] for check in checks)
    display.say()
    display.say(", ".join(f"{count} {status}" for status, count in counts.items()))


def exit_status(document: Document) -> int:
    return int(any(check["status"] == "failed" for check in document["checks"]))
