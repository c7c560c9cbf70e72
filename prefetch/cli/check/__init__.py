"""`prefetch check`: do PrefetchLoader and `optimize` give right batches on this machine?"""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
from rich.text import Text

from prefetch.cli import display, sources
from prefetch.cli.check import streams, values
from prefetch.cli.display import Announce, Block, Document
from prefetch.cli.errors import Inconclusive, Skipped, describe, without_folders

VERSION = 2  # 1 had no status "inconclusive"
_STATUSES: dict[type, str] = {Skipped: "skipped", Inconclusive: "inconclusive"}
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow", "inconclusive": "yellow"}


def run(options: Namespace, announce: Announce) -> Document:
    device = sources.choose_device(options.device)
    source = sources.users_source(options.loader, options.batches) if options.loader else None
    # First, as a fault on the device can make every later call fail.
    document = display.header("prefetch-check", VERSION, device)
    document |= {"paths": {}, "copy_gigabytes_per_second": {}, "checks": []}
    checks = _checks(source, document["paths"], document["copy_gigabytes_per_second"])
    for done, (name, check) in enumerate(checks.items()):
        announce(name, done / len(checks))
        try:
            status, text = "passed", check(device)
        except Exception as error:
            status, text = _STATUSES.get(type(error), "failed"), describe(error)
        document["checks"].append({"name": name, "status": status, "detail": without_folders(text)})
    return document


def _checks(
    source: sources.DataSource | None, paths: dict[str, str], bandwidth: dict[str, float]
) -> dict[str, Callable[[torch.device], str]]:
    """The checks by name. One that passes returns what it found. Some fill in the two dicts."""
    return {
        "loader with workers": partial(values.loader_with_workers, paths),
        "normalization": values.normalization,
        "Triton kernel": values.triton_kernel,
        "race: late side stream": partial(
            streams.with_control, streams.late_side_stream, streams.without_the_wait
        ),
        "race: late consumer": partial(
            streams.with_control, streams.late_consumer, streams.without_record_stream
        ),
        "copy bandwidth": partial(streams.copy_bandwidth, bandwidth),
        "image kernels": values.image_kernels,
        "table lookup": values.table_lookup,
        "optimize": partial(values.on_recipes, values.optimized, paths),
        "cache": partial(values.on_recipes, values.cached, paths),
        "your loader": partial(values.on_users_loader, values.wrapped, source),
        "your loader, optimized": partial(values.on_users_loader, values.optimized, source),
        "your loader, cached": partial(values.on_users_loader, values.cached, source),
    }


def render(document: Document) -> Iterator[Block]:
    checks = document["checks"]
    versions = ", ".join(f"{name} {v}" for name, v in document["versions"].items() if v)
    title = f"prefetch check on {display.hardware_label(document)}\n"
    yield Text.assemble((title, "bold"), versions)
    yield display.paths_table(["path", "state"], document["paths"])
    yield display.table(
        ["check", "result", "detail"],
        [(c["name"], Text(c["status"], _STYLES[c["status"]]), c["detail"]) for c in checks],
    )
    counts = Counter(passed=0, failed=0, skipped=0)
    counts.update(check["status"] for check in checks)
    yield ", ".join(f"{count} {status}" for status, count in counts.items())


def exit_status(document: Document) -> int:
    return int(any(check["status"] == "failed" for check in document["checks"]))
