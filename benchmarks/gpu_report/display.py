"""A report as text and as a picture."""

from benchmarks.gpu_report.plan import STAGES


def summary(name, stage):
    counts = "".join(f", {count} {outcome}" for outcome, count in stage.get("counts", {}).items())
    lines = [f"{name}: {stage['status']} in {stage['seconds']:.0f} s{counts}"]
    if stage.get("photos") == "generated":
        lines[0] += ", on generated photos"
    for test in stage.get("not_passed", []):
        if test["outcome"] in ("failed", "unfinished"):
            lines.append(f"  {test['outcome']}: {test['test']}")
    return "\n".join(lines)


def target_line(target):
    value = "-" if target["value"] is None else f"{target['value']:.3f}"
    bound = f">= {target['at_least']:g}" if "at_least" in target else f"<= {target['at_most']:g}"
    verdict = {True: "met", False: "MISSED", None: "not judged"}[target["met"]]
    return f"{verdict:10} {value:>8} {bound:8} {target['name']}"


def title(report):
    if report["rehearsal"]:
        return f"REHEARSAL on {report['device']}: no figure here says anything about a GPU"
    return f"GPU report: {report['device']}, {report['date']}"


def closing_lines(report):
    lines = [target_line(target) for target in report["targets"]]
    if missing := [name for name in STAGES if name not in report["stages"]]:
        lines.append(f"Not in this report: {', '.join(missing)}")
    return [*lines, title(report)]


def draw(report, file):
    """The scenarios on the left; the stages and the targets on the right."""
    from prefetch.cli.bench.report import draw_comparison, new_figure

    lines = [
        (summary(name, stage).splitlines()[0], stage["status"] != "passed")
        for name, stage in report["stages"].items()
    ]
    lines += [("", False), *((target_line(t), t["met"] is False) for t in report["targets"])]
    results = [stage.get("result") or {} for stage in report["stages"].values()]
    results = [result for result in results if "rows" in result]
    figure = new_figure(15, 1 + max(2.6 * len(results), 0.17 * len(lines)))
    figure.suptitle(title(report), fontweight="bold")
    left, right = figure.subfigures(1, 2)
    for place, result in enumerate(results, 1):
        draw_comparison(left.add_subplot(len(results), 1, place), result)
    for place, (line, is_bad) in enumerate(lines):
        height = 1 - 0.17 * (place + 1) / (figure.get_figheight() - 0.5)
        colour = "firebrick" if is_bad else "black"
        right.text(0.02, height, line, family="monospace", fontsize=8, color=colour)
    figure.savefig(file)
