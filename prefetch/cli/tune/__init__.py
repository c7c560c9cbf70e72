"""`prefetch tune`: the best settings for a loader, as lines to paste."""

from argparse import Namespace
from time import perf_counter

import torch

from prefetch.cli import display, machine
from prefetch.cli.errors import BadInput
from prefetch.cli.machine import Document
from prefetch.cli.measure import timing, workload
from prefetch.cli.measure.workload import Workload
from prefetch.cli.tune.search import WORTH_IT, Search, Settings
from prefetch.stats.report import sample_breakdown
from prefetch.vision.run import kernels

VERSION = 1


def run(options: Namespace) -> Document:
    with display.progress() as announce:
        announce("preparing the data and the model", 0)
        work = Workload(options)
        announce("compiling the kernels, which is done once", 0)
        kernels.wait()
        search = Search(work, perf_counter() + options.budget, announce)
        with timing.short_collections():
            is_complete = search.run()
    if not search.rates:
        raise BadInput(f"--budget {options.budget:g} is too short for one trial. Raise it.")
    best = search.best
    return machine.header("prefetch-tune", VERSION, work.device) | {
        "workload": work.as_dict(),
        "budget": options.budget,
        "complete": is_complete,
        "optimize": search.optimizes,
        "trials": [settings._asdict() | {"rate": rate} for settings, rate in search.rates.items()],
        "best": best._asdict() | {"rate": search.rates[best]},
        "sample_seconds": search.sample_times,
        "lines": [*_loader_lines(work, best), _wrapper_line(work, best, search.optimizes)],
    }


def _loader_lines(work: Workload, best: Settings) -> list[str]:
    lines, loader = [], work.source.loader
    threads = timing.threads_beside(best.workers)
    if work.device.type == "cpu" and threads < torch.get_num_threads():
        lines.append(f"torch.set_num_threads({threads})  # on the CPU, leaves cores to the workers")
    if loader is None:
        return lines
    settings = {"num_workers": best.workers}
    if loader.batch_size is not None:
        settings = {"batch_size": loader.batch_size} | settings
    if best.workers:
        settings["prefetch_factor"] = best.prefetch_factor or 2
    given = ", ".join(f"{name}={value}" for name, value in settings.items())
    keep = "# Keep your other arguments"
    if loader.num_workers and not best.workers:  # a DataLoader would refuse these
        keep += ", but not persistent_workers, prefetch_factor, timeout or multiprocessing_context"
    return [*lines, f"{keep}.", f"loader = DataLoader(dataset, {given})"]


def _wrapper_line(work: Workload, best: Settings, optimizes: bool) -> str:
    """It names no device, so that the script goes on choosing the best there is."""
    wrapper = "prefetch.optimize" if optimizes else "PrefetchLoader"
    options = {"depth": best.depth} | (work.optimize_options if optimizes else work.options)
    given = (f"{name}={v}" for name, v in options.items() if v not in (False, torch.float32))
    return f"loader = {wrapper}(loader, {', '.join(given)})"


def show(document: Document) -> None:
    trials = document["trials"]
    display.paragraph(_headline(document), "bold")
    display.say()
    rows = [
        [
            *("-" if trial[name] is None else str(trial[name]) for name in Settings._fields),
            f"{trial['rate']:,.0f}",
            f"{trial['rate'] / trials[0]['rate']:.2f}x",
            "chosen" if trial == document["best"] else "start" if trial is trials[0] else "",
        ]
        for trial in trials
    ]
    headings = [*Settings._fields, f"{document['workload']['unit']}/s", "of the start", ""]
    display.table(headings, rows, numbers=range(5))
    display.say()
    if times := document.get("sample_seconds"):
        display.paragraph(f"Under optimize, {sample_breakdown(times)}.")
    setting = f"{workload.label(document['workload'])}, on {machine.label(document)}"
    display.paragraph(f"Started from {setting}. Gains under {WORTH_IT:.0%} are ignored.", "dim")
    if not document["complete"]:
        display.say("The budget ran out before the search was complete.", "yellow")
    display.say()
    for line in document["lines"]:
        display.say(line, "bold")


def _headline(document: Document) -> str:
    start, best = document["trials"][0], document["best"]
    wrapper = "optimize" if document.get("optimize") else "PrefetchLoader"
    speed = f"{best['rate']:,.0f} {document['workload']['unit']} a second under {wrapper}"
    if best == start:
        return f"No settings that were tried beat those at the start: {speed}."
    return f"The settings below give {speed}, {best['rate'] / start['rate']:.2f}x the start's."


def exit_status(document: Document) -> int:
    return 0
