"""The report in words: for a terminal, as commands to copy, and as a list of labels to check.

`report` is in the form of `explain --json`.
"""

import csv
import io
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from frcnn.evaluation.leaks import leak_note
from frcnn.explain.advice import MIN_GAIN
from frcnn.explain.error_costs import MEANINGS
from frcnn.explain.explanation import STEPS
from frcnn.utils.tables import table

SUSPECTS = "suspect_labels"


def add_commands(report: dict[str, Any], run: Path, overrides: Sequence[str]) -> None:
    """`overrides` are those that `explain` was given."""

    def command(*words: str) -> str:
        return shlex.join(["frcnn", *words])

    for advice in report["advice"]:
        replaced = {_key(word) for word in advice["overrides"]}
        kept = [word for word in overrides if _key(word) not in replaced]
        advice["command"] = command("eval", str(run), *kept, *advice["overrides"])
    known = {name: report["thresholds"][name] for name in report["model_classes"]}
    setting = f"detection.class_thresholds={json.dumps(known, ensure_ascii=False)}"
    kept = [word for word in overrides if not _key(word).startswith(("data.", "eval.", _key(setting)))]
    report["thresholds_command"] = command("predict", str(run), "IMAGES", *kept, setting)


def explain_text(report: Mapping[str, Any]) -> str:
    rows = [[STEPS[step].title, lost, report["funnel"][step]] for step, lost in report["lost"].items()]
    metrics, lines = (
        report["metrics"],
        [table(["step", "lost", "left"], [["Objects", None, report["objects"]], *rows])],
    )
    if metrics["ap"] is not None:
        interval = report["ap_interval"] and " (95% interval {:.1%} to {:.1%})".format(*report["ap_interval"])
        lines.append(
            f"AP {metrics['ap']:.1%}{interval or ''}, AP50 {metrics['ap50']:.1%}. {leak_note(metrics)}"
        )
    if best := report["best_threshold"]:
        lines.append(
            "From a score of {score:.3f}, precision is {precision:.1%} and recall {recall:.1%}.".format(
                **best
            )
        )
    if (cost := report["error_costs"][0])["ap50_gain"] > 0:
        lines.append(
            f"The costliest error is {MEANINGS[cost['kind']]}: {100 * cost['ap50_gain']:.1f} points of AP50."
        )
    for advice in report["advice"]:
        lines.append(f"Tested: {gain_sentence(advice)}\n  {advice['command']}")
    if report["advice"]:
        lines.append(
            f"These settings were chosen on '{metrics['split']}', so expect a little less on other images."
        )
    elif report["trials"]:
        lines.append(no_advice(report))
    lines += [f"Untested: {each['action']} {each['evidence']}" for each in report["untested_advice"]]
    if report["against"]:
        lines.append(comparison_sentence(report["against"]))
    return "\n".join(line.rstrip() for line in [*lines, *report["notes"]])


def gain_sentence(advice: Mapping[str, Any]) -> str:
    points = 100 * advice["gain"]
    return f"AP rises by {points:.1f} points to {advice['ap']:.1%}, in {advice['time']:.1f}× the time."


def no_advice(report: Mapping[str, Any]) -> str:
    if not report["trials"]:
        return "No other settings were tried."
    text = f"None of the {len(report['trials'])} settings that were tried is sure to raise AP."
    best = max(report["trials"], key=lambda trial: trial["gain"])
    if best["gain"] >= MIN_GAIN:
        words = " ".join(best["overrides"])
        text += f" The best, {words}, gained {100 * best['gain']:.1f} points, which may be noise."
    return text


def comparison_sentence(against: Mapping[str, Any]) -> str:
    counts = f"This run gains {len(against['gained'])} objects and loses {len(against['lost'])}."
    if against["ap"] is None:
        return "The images of the comparison hold no objects."
    verdict = "There are too few images to tell that from noise."
    if against["noise"] is not None:
        word = "exceeds" if against["exceeds_noise"] else "is within"
        verdict = f"The difference {word} the noise of ±{100 * against['noise']:.1f} points."
    scores = "AP is {ap:.1%}, against {other_ap:.1%} for {run}.".format(**against)
    return f"{scores} {verdict} {counts}"


def suspects_csv(report: Mapping[str, Any]) -> str:
    def cell(value: Any) -> Any:
        """A spreadsheet would take some texts for formulas."""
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
