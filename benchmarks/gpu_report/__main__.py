"""Runs the stages of the GPU report, or opens saved reports."""

import argparse
import json
import signal
import sys
from pathlib import Path
from time import monotonic

import torch

from benchmarks.gpu_report import display, document, running
from benchmarks.gpu_report.plan import PART_SECONDS, PARTS, STAGES
from tests import dry_cuda


def main(argv=None):
    options = parse(argv)
    if report := options.saved:
        for name, entry in report["stages"].items():
            print(display.summary(name, entry))
        save(report, options.out)
    else:
        report = run(options)
    print(*display.closing_lines(report), sep="\n", flush=True)
    display.draw(report, options.out / "report.png")
    return int(not document.is_good(report))


def run(options):
    machine = "dry CUDA" if dry_cuda.active() else "cpu" if options.rehearse else "gpu"
    device = "the CPU" if machine == "cpu" else torch.cuda.get_device_name()
    report = document.new(device, rehearsal=machine != "gpu")
    for stages, seconds in budgets(options):
        end = monotonic() + seconds
        for place, stage in enumerate(stages):
            # What a stage does not use goes to the later ones.
            start = monotonic()
            share = (end - start) * stage.seconds / sum(later.seconds for later in stages[place:])
            try:
                entry = running.run_stage(stage, machine, start + share - running.GRACE_SECONDS)
            except Exception as error:
                entry = {"status": "failed", "log": repr(error)}
            document.add(report, stage.name, entry | {"seconds": round(monotonic() - start, 1)})
            save(report, options.out)  # after each stage, in case the machine is taken away
            print(display.summary(stage.name, report["stages"][stage.name]), flush=True)
    return report


def budgets(options):
    """Lists of stages, each with the seconds that they share."""
    if options.only:
        groups = [[STAGES[name] for name in dict.fromkeys(options.only)]]
    else:
        groups = [PARTS[part] for part in dict.fromkeys(options.part or PARTS)]
    if options.seconds:
        return [([stage for group in groups for stage in group], options.seconds)]
    return [(group, PART_SECONDS) for group in groups]


def save(report, folder):
    (folder / "report.json").write_text(json.dumps(report, indent=1) + "\n")


def parse(argv):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="gets report.json and report.png")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--part", nargs="+", type=int, choices=PARTS, help="(default: all)")
    what.add_argument("--only", nargs="+", choices=STAGES, metavar="STAGE", help=" ".join(STAGES))
    what.add_argument("--open", nargs="+", type=Path, metavar="JSON", help="merge saved reports")
    parser.add_argument("--rehearse", action="store_true", help="a small run on the CPU")
    parser.add_argument(
        "--seconds", type=int, help=f"for all stages together (default: {PART_SECONDS} a part)"
    )
    options = parser.parse_args(argv)
    if options.seconds is not None and options.seconds < 1:
        parser.error("--seconds must be at least 1.")
    if not (options.open or options.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device. Pass --rehearse to try the script on the CPU.")
    try:
        options.saved = options.open and document.merged(options.open)
        options.out.mkdir(parents=True, exist_ok=True)
    except ValueError as error:
        parser.error(f"--open: {error}.")
    except OSError as error:
        parser.error(f"--out {options.out} cannot be a folder: {error.strerror}.")
    return options


if __name__ == "__main__":
    # A stage has its own session, so it would outlive us unless our cleanup runs.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.exit(main())
