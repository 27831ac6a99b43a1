"""The text parts of the report: the terminal's summary, commands to copy, and the CSV of suspect labels.

Every `report` argument is in the form of `explain --json`.
"""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from frcnn.evaluation.leaks import leak_note
from frcnn.explain.advice import MIN_GAIN
from frcnn.explain.error_costs import MEANINGS
from frcnn.explain.explanation import STEPS
from frcnn.utils.shell import command_line

SUSPECTS = "suspect_labels"


def add_commands(report: dict[str, Any], run: Path, overrides: Sequence[str]) -> None:
    """Add the commands that apply the advice and the thresholds. They repeat the user's `overrides`."""
    for advice in report["advice"]:
        replaced = {_key(word) for word in advice["overrides"]}
        kept = [word for word in overrides if _key(word) not in replaced]
        advice["command"] = command_line(["frcnn", "eval", run, *kept, *advice["overrides"]])
    known = {name: report["thresholds"][name] for name in report["model_classes"]}
    setting = f"detection.class_thresholds={json.dumps(known, ensure_ascii=False)}"
    kept = [word for word in overrides if not _key(word).startswith(("data.", "eval.", _key(setting)))]
    report["thresholds_command"] = command_line(["frcnn", "predict", run, "IMAGES", *kept, setting])


def explain_text(report: Mapping[str, Any]) -> str:
    """Return the summary for the terminal. The page has the full tables."""
    metrics, lines = report["metrics"], []
    if metrics["ap"] is not None:
        interval = report["ap_interval"] and " (95% interval {:.3f} to {:.3f})".format(*report["ap_interval"])
        lines.append(
            f"AP {metrics['ap']:.3f}{interval or ''}, AP50 {metrics['ap50']:.3f}. {leak_note(metrics)}"
        )
    if best := report["best_threshold"]:
        lines.append(
            f"The best score threshold is {best['score']:.3f}, "
            f"with precision {best['precision']:.1%} and recall {best['recall']:.1%}."
        )
    if lost := [f"{STEPS[step].title} {count}" for step, count in report["lost"].items() if count]:
        lines.append(
            f"{report['found']} of {report['objects']} objects are found at some score. "
            f"Objects lost at each stage: {', '.join(lost)}."
        )
    if (cost := report["error_costs"][0])["ap50_gain"] > 0:
        lines.append(
            f"The costliest kind of error is {MEANINGS[cost['kind']]}. "
            f"Such errors cost {100 * cost['ap50_gain']:.1f} points of AP50."
        )
    for advice in report["advice"]:
        lines.append(f"Tested: {gain_sentence(advice)}\n  {advice['command']}")
    if report["advice"]:
        lines.append(f"These settings were chosen on '{metrics['split']}', so other images may gain less.")
    elif report["trials"]:
        lines.append(no_advice(report))
    lines += [f"Untested: {each['action']} {each['evidence']}" for each in report["untested_advice"]]
    if report["against"]:
        lines.append(comparison_sentence(report["against"]))
    return "\n".join(line.rstrip() for line in [*lines, *report["notes"]])


def gain_sentence(advice: Mapping[str, Any]) -> str:
    """Return a sentence on what one piece of tested advice gains and costs."""
    return (
        f"AP rises by {100 * advice['gain']:.1f} points to {advice['ap']:.1%}, "
        f"and inference takes {advice['time']:.1f} times as long."
    )


def no_advice(report: Mapping[str, Any]) -> str:
    """Return the sentences that explain why the report has no tested advice."""
    if not report["trials"]:
        return "No other settings were tried."
    text = f"None of the {len(report['trials'])} settings that were tried clearly raises AP."
    best = max(report["trials"], key=lambda trial: trial["gain"])
    if best["gain"] >= MIN_GAIN:
        words = " ".join(best["overrides"])
        text += f" The best one, {words}, gained {100 * best['gain']:.1f} points, which may be chance."
    return text


def comparison_sentence(against: Mapping[str, Any]) -> str:
    """Return a summary of `report["against"]`, the comparison with another run."""
    if against["ap"] is None:
        return "The two runs cannot be compared, because the images have no labelled objects."
    verdict = "There are too few images to tell whether the difference is chance."
    if against["noise"] is not None:
        amount = "more than" if against["exceeds_noise"] else "within"
        verdict = (
            f"The difference is {amount} the ±{100 * against['noise']:.1f} points that chance can explain."
        )
    return (
        f"AP is {against['ap']:.1%} for this run and {against['other_ap']:.1%} for {against['run']}. "
        f"{verdict} Only this run finds {len(against['gained'])} of the objects, "
        f"and only the other run finds {len(against['lost'])}."
    )


def suspects_csv(report: Mapping[str, Any]) -> str:
    """Return the text of `suspect_labels.csv`."""

    def cell(value: Any) -> Any:
        """Return a cell's value, and escape text that a spreadsheet would run as a formula."""
        if isinstance(value, list):
            value = " ".join(f"{side:.1f}" for side in value)
        return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value

    keys = ("suspicion", "split", "file", "kind", "class", "suggested")
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["rank", *keys, "x1", "y1", "x2", "y2"])
    for rank, row in enumerate(report["suspect_labels"], start=1):
        writer.writerow([rank, *(cell(row[key]) for key in keys), *(round(side, 1) for side in row["box"])])
    return text.getvalue()


def _key(override: str) -> str:
    return override.partition("=")[0].strip()
