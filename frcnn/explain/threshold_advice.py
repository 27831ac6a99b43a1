"""Advice on score thresholds. Every `report` argument is in the form of `explain --json`."""

from collections.abc import Mapping
from math import floor
from typing import Any

from frcnn.evaluation.thresholds import Threshold, best_by_f1
from frcnn.evaluation.voc import Outcomes
from frcnn.explain.commands import Commands

RECALL_WEIGHT = 4  # F2 is F1 with each object counted this many times


def class_thresholds_command(report: Mapping[str, Any], commands: Commands) -> str:
    """Return the command that detects with each class's own threshold."""
    known = {name: report["thresholds"][name] for name in report["model_classes"]}
    return commands.predict({"detection.class_thresholds": known})


def lower_threshold(
    report: Mapping[str, Any], outcomes: Outcomes, commands: Commands
) -> dict[str, Any] | None:
    """Return the threshold with the best F2, which favours recall, with its figures and its command.

    The result is None unless the best threshold loses more objects than any other step, and F2's is lower.
    """
    if not report["largest_loss"] or report["largest_loss"]["step"] != "threshold":
        return None
    by_f2 = best_by_f1(outcomes.scores, outcomes.true, RECALL_WEIGHT * report["objects"])
    if not by_f2 or by_f2.score >= report["best_threshold"]["score"]:
        return None
    score = floor(by_f2.score * 1000) / 1000
    kept = outcomes.true[outcomes.scores >= score]
    command = commands.predict({"detection.score_threshold": score}, "--draw-from", score)
    return Threshold.from_counts(score, kept.sum(), len(kept), report["objects"])._asdict() | {
        "command": command
    }
