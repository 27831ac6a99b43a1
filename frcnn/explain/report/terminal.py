"""The summary of the report that the terminal shows."""

from collections.abc import Mapping
from typing import Any

from frcnn.data.problems import counted
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import ap_name, leading
from frcnn.evaluation.rare_classes import rare_class_note
from frcnn.explain.findings import Findings
from frcnn.explain.report import sentences
from frcnn.explain.wording import describe_errors, describe_steps


def explain_text(findings: Findings) -> str:
    """Return the summary for the terminal. The page has the full tables."""
    report = findings.report
    lines = [*_scores(report), *_errors(findings), *_advice(report)]
    if report["against"]:
        lines.append(f"{sentences.difference(report)} {sentences.changed_objects(report)}")
    return "\n".join(filter(None, [*lines, *report["notes"]]))


def _scores(report: Mapping[str, Any]) -> list[str]:
    metrics, lines = report["metrics"], []
    scores, name = leading(metrics), ap_name(metrics)
    if scores["ap"] is not None:
        interval = report["ap_interval"] and " (95% interval {:.3f} to {:.3f})".format(*report["ap_interval"])
        lines.append(
            f"The {name} is {scores['ap']:.3f}{interval or ''}, and the {name}50 is {scores['ap50']:.3f}."
        )
    lines += [leak_note(metrics), rare_class_note(metrics)]
    if best := report["best_threshold"]:
        lines.append(
            f"At the best score threshold, {best['score']:.3f}, the model finds {report['found']} of "
            f"{counted(report['objects'], 'object')}. Recall is {best['recall']:.1%} and precision is "
            f"{best['precision']:.1%}."
        )
    return lines


def _errors(findings: Findings) -> list[str]:
    report, lines = findings.report, []
    steps = describe_steps(report["lost"], findings.config)
    if lost := sorted(((count, name) for name, count in report["lost"].items() if count), reverse=True):
        counts = ", ".join(f"{steps[name].title} {count}" for count, name in lost)
        lines.append(
            f"It misses {counted(len(report['missed']), 'object')}. Objects lost at each stage: {counts}."
        )
    if (cost := report["error_costs"][0])["ap50_gain"] > 0:
        kind = describe_errors(findings.config.task)[cost["kind"]]
        lines.append(
            f"The costliest kind of error is '{kind.title}'. Fixing these errors would add "
            f"{100 * cost['ap50_gain']:.1f} points of {ap_name(report['metrics'])}50."
        )
    return lines


def _advice(report: Mapping[str, Any]) -> list[str]:
    lines = [f"Tested: {sentences.gain(each, report)}\n  {each['command']}" for each in report["advice"]]
    if report["advice"]:
        lines.append(
            f"These settings were chosen on '{report['metrics']['split']}', so other images may gain less."
        )
    elif report["trials"]:
        lines.append(sentences.no_advice(report))
    if report["lower_threshold"]:
        lines.append(f"Tested: {sentences.lower_threshold(report)}\n  {report['lower_threshold']['command']}")
    return lines + [
        f"Untested: {each['action']} {each['evidence']}\n  {each['command']}"
        for each in report["untested_advice"]
    ]
