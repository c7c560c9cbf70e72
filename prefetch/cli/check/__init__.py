"""`prefetch check`: does PrefetchLoader give right batches on this machine?"""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from functools import partial

from rich.text import Text

from prefetch.cli import display, machine, sources
from prefetch.cli.check import streams, values
from prefetch.cli.check.outcome import Failed, Skipped
from prefetch.cli.errors import anonymous, describe
from prefetch.cli.machine import Document

VERSION = 1
_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}


def run(options: Namespace) -> Document:
    device = machine.choose_device(options.device)
    source = sources.users_source(options.loader) if options.loader else None
    wanted = source.first(options.batches) if source else []
    paths: dict[str, str] = {}
    bandwidth: dict[str, float] = {}
    checks = {
        "loader with workers": partial(values.loader_with_workers, device, paths),
        "normalization": partial(values.normalization, device),
        "Triton kernel": partial(values.triton_kernel, device),
        "race: late side stream": partial(streams.late_side_stream, device),
        "race: late consumer": partial(streams.late_consumer, device),
        "copy bandwidth": partial(streams.copy_bandwidth, device, bandwidth),
        "your loader": partial(values.users_loader, device, source, wanted, options.batches),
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
    counts = Counter(check["status"] for check in checks)
    display.say()
    display.say(", ".join(f"{counts[status]} {status}" for status in _STYLES))


def exit_status(document: Document) -> int:
    return int(any(check["status"] == "failed" for check in document["checks"]))
