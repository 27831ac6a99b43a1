"""Advice that needs another training, and so is untested, each with its evidence."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from frcnn.config import Config
from frcnn.explain.funnel import Funnel

NOTABLE = 0.03  # of AP50, or of the objects
SMALL_SIDE = 16  # at the input


def retraining_advice(report: Mapping[str, Any], funnel: Funnel, config: Config) -> list[dict[str, str]]:
    """`report` is in the form of `explain --json`."""
    if not report["objects"]:
        return []
    return [{"action": action, "evidence": evidence} for action, evidence in _cases(report, funnel, config)]


def _cases(report: Mapping[str, Any], funnel: Funnel, config: Config) -> Iterator[tuple[str, str]]:
    objects, gains = report["objects"], {each["kind"]: each["ap50_gain"] for each in report["error_costs"]}
    if (lost := report["lost"]["anchors"]) >= NOTABLE * objects:
        yield "Train again with anchors=auto.", f"No anchor covers {lost} of the {objects} objects."

    small, found = np.sqrt(funnel.shapes.prod(axis=1)) < SMALL_SIDE, funnel.passed == len(funnel.steps)
    if (small & ~found).sum() >= NOTABLE * objects and (
        small.all() or found[small].mean() < found.mean() - 0.05
    ):
        rest = "" if small.all() else f", against {found[~small].mean():.0%} of the larger ones"
        yield (
            f"Train with a larger {'input.tile_zoom' if config.input.tile else 'input.short_side'}.",
            f"{small.sum()} objects are under {SMALL_SIDE} px at the input, and {found[small].mean():.0%} of "
            f"them are found{rest}.",
        )

    if (seen := report["training_split"]) and seen["ap50"] is not None:
        own, unseen = seen["ap50"], report["metrics"]["ap50"]
        evidence = f"AP50 is {own:.1%} on the training images and {unseen:.1%} on these."
        if own < 0.85:
            yield "Train for longer, as the model has not yet learnt its training images.", evidence
        if own - unseen > 0.15:
            yield "Label more images like these, or train with stronger augmentation.", evidence

    confusion = np.array(report["confusion"])[:-1, :-1]
    np.fill_diagonal(confusion, 0)
    if gains["wrong_class"] >= NOTABLE and confusion.any():
        true, taken = (report["classes"][i] for i in np.unravel_index(confusion.argmax(), confusion.shape))
        yield (
            f"Check the labels of '{true}' and '{taken}', and add examples of '{true}'.",
            f"Wrong classes cost {100 * gains['wrong_class']:.1f} points of AP50. The commonest is '{true}' "
            f"taken for '{taken}' ({confusion.max()} of the objects).",
        )
    if gains["background"] >= NOTABLE:
        yield (
            "Add the labels that are missing, and images of what the model mistakes for objects.",
            f"Boxes near no labelled object cost {100 * gains['background']:.1f} points of AP50.",
        )
