"""`prefetch check`: do PrefetchLoader and `optimize` give right batches on this machine?"""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial

from rich.text import Text

from prefetch.cli import display, machine
from prefetch.cli.check import controls, optimized, streams, values
from prefetch.cli.check.outcome import Failed, Inconclusive, Skipped
from prefetch.cli.data import sources
from prefetch.cli.errors import anonymous, describe
from prefetch.cli.machine import Document

VERSION = 2  # 1 had no status "inconclusive"
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow", "inconclusive": "yellow"}


def run(options: Namespace) -> Document:
    device = machine.choose_device(options.device)
    source = sources.users_source(options.loader) if options.loader else None
    wanted = source.first(options.batches) if source else []
    users = device, source, wanted, options.batches
    paths: dict[str, str] = {}
    bandwidth: dict[str, float] = {}
    checks: dict[str, Callable[[], str]] = {
        "loader with workers": partial(values.loader_with_workers, device, paths),
        "normalization": partial(values.normalization, device),
        "Triton kernel": partial(values.triton_kernel, device),
        "race: late side stream": partial(
            controls.controlled, streams.late_side_stream, controls.without_the_wait, device
        ),
        "race: late consumer": partial(
            controls.controlled, streams.late_consumer, controls.without_record_stream, device
        ),
        "copy bandwidth": partial(streams.copy_bandwidth, device, bandwidth),
        "image kernels": optimized.image_kernels,
        "table lookup": partial(optimized.table_lookup, device),
        "optimize": partial(optimized.own_recipes, device, paths),
        "cache": partial(optimized.own_recipes_cached, device, paths),
        "your loader": partial(values.users_loader, *users),
        "your loader, optimized": partial(optimized.users_loader, *users),
        "your loader, cached": partial(optimized.users_loader_cached, *users),
    }
    # First, as a fault on the device can make every later call fail.
    document = machine.header("prefetch-check", VERSION, device)
    results = []
    with display.progress() as announce:
        for done, (name, check) in enumerate(checks.items()):
            announce(name, done / len(checks))
            status, detail = _attempt(check)
            results.append({"name": name, "status": status, "detail": anonymous(detail)})
    return document | {"paths": paths, "copy_gigabytes_per_second": bandwidth, "checks": results}


def _attempt(check: Callable[[], str]) -> tuple[str, str]:
    try:
        return "passed", check()
    except Skipped as reason:
        return "skipped", str(reason)
    except Inconclusive as reason:
        return "inconclusive", str(reason)
    except Failed as reason:
        return "failed", str(reason)
    except Exception as error:
        return "failed", describe(error)


def show(document: Document) -> None:
    checks = document["checks"]
    display.say(f"prefetch check on {machine.label(document)}", "bold")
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
