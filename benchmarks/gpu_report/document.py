"""The report's JSON document: its targets, its verdict, and opening saved ones."""

import json
from datetime import UTC, datetime

from benchmarks.gpu_report.plan import STAGES, Scenario

FORMAT = "prefetch-gpu-report"
VERSION = 2  # 1 had no "device", no target's "stage", and no status "skipped" or "inconclusive"
SHARE_OF_CEILING = 0.99
SHARE_OF_RIVAL = 0.98
NOT_RIVALS = ("prefetch", "optimize", "cached", "ceiling")


def new(device, rehearsal):
    return {
        "format": FORMAT,
        "version": VERSION,
        "date": datetime.now(UTC).date().isoformat(),
        "device": device,
        "rehearsal": rehearsal,
        "stages": {},
        "targets": [],
    }


def add(report, name, entry):
    """Replaces an earlier run of the stage, and its targets."""
    report["stages"][name] = entry
    unjudged = {"met": None} if report["rehearsal"] else {}
    report["targets"] = [target for target in report["targets"] if target["stage"] != name]
    report["targets"] += [target | {"stage": name} | unjudged for target in targets(name, entry)]


def targets(name, entry):
    """A target that could not be measured has no value, and is not met."""
    stage = STAGES.get(name)
    if not isinstance(stage, Scenario):
        return [figure for figure in entry.get("figures", []) if "met" in figure]
    rows = {row["name"]: row for row in (entry.get("result") or {}).get("rows", [])}
    rivals = [
        n for n, row in rows.items() if n not in NOT_RIVALS and row["status"] != "unavailable"
    ]
    bounds = dict.fromkeys(rivals or ["baseline"], SHARE_OF_RIVAL)
    if stage.near_ceiling:
        bounds["ceiling"] = SHARE_OF_CEILING
    found = []
    for other, bound in bounds.items():
        value = rows.get(other, {}).get("prefetch_ratio")
        target = {"name": f"{name}: speed over {other}", "value": value, "at_least": bound}
        found.append(target | {"met": value is not None and value >= bound})
    return found


def is_good(report):
    """A rehearsal cannot have a race or run every test, so it only has to get through."""
    good = ("passed", "skipped", "inconclusive") if report["rehearsal"] else ("passed",)
    stages_passed = all(entry["status"] in good for entry in report["stages"].values())
    return stages_passed and not any(target["met"] is False for target in report["targets"])


def merged(files):
    """One report from saved ones of any version. For each stage, the last file that has it wins."""
    saved = [_load(file) for file in files]
    if len({(each["device"], each["rehearsal"]) for each in saved}) > 1:
        devices = " and ".join(dict.fromkeys(each["device"] for each in saved))
        raise ValueError(f"these reports are from different devices: {devices}")
    report = new(saved[0]["device"], saved[0]["rehearsal"])
    report["date"] = max(each["date"] for each in saved)
    for each in saved:
        for name, entry in each["stages"].items():
            add(report, name, entry)
    return report


def _load(file):
    try:
        report = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file}: {error}") from error
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{file} is not a GPU report")
    if report["version"] > VERSION:
        raise ValueError(f"{file} has version {report['version']}: open it with a newer checkout")
    if report["version"] == 1:
        results = [entry["result"] for entry in report["stages"].values() if entry.get("result")]
        name = results[0]["hardware"]["device_name"] if results else "an unnamed GPU"
        report["device"] = "the CPU" if report["rehearsal"] else name
    return report
