"""Advice that `frcnn explain` cannot test, because it needs more training or work on the labels."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from frcnn.config import Config
from frcnn.explain.funnel import Funnel

NOTABLE = 0.03  # a cause gets advice if it costs this much AP50, or this share of the objects
SMALL_SIDE = 16  # pixels at the input size


def retraining_advice(report: Mapping[str, Any], funnel: Funnel, config: Config) -> list[dict[str, str]]:
    """Return each recommended action with its evidence. `report` is in the form of `explain --json`."""
    if not report["objects"]:
        return []
    return [{"action": action, "evidence": evidence} for action, evidence in _cases(report, funnel, config)]


def _cases(report: Mapping[str, Any], funnel: Funnel, config: Config) -> Iterator[tuple[str, str]]:
    objects, gains = report["objects"], {each["kind"]: each["ap50_gain"] for each in report["error_costs"]}
    if (lost := report["lost"]["anchors"]) >= NOTABLE * objects:
        yield (
            "Train again with anchors=auto.",
            f"{lost} of the {objects} objects are not covered by any anchor.",
        )

    small, found = np.sqrt(funnel.shapes.prod(axis=1)) < SMALL_SIDE, funnel.passed == len(funnel.steps)
    if (small & ~found).sum() >= NOTABLE * objects and (
        small.all() or found[small].mean() < found.mean() - 0.05
    ):
        rest = "" if small.all() else f", compared with {found[~small].mean():.0%} of the larger objects"
        yield (
            f"Train with a larger {'input.tile_zoom' if config.input.tile else 'input.short_side'}.",
            f"{small.sum()} objects are smaller than {SMALL_SIDE} px at the input size. "
            f"The model finds {found[small].mean():.0%} of them{rest}.",
        )

    if (seen := report["training_split"]) and seen["ap50"] is not None:
        own, unseen = seen["ap50"], report["metrics"]["ap50"]
        evidence = f"AP50 is {own:.1%} on the training images and {unseen:.1%} on the scored images."
        if own < 0.85:
            yield "Train for longer, because the model does not yet fit its training images.", evidence
        if own - unseen > 0.15:
            yield "The model overfits. Label more images, or train with stronger augmentation.", evidence

    confusion = np.array(report["confusion"])[:-1, :-1]
    np.fill_diagonal(confusion, 0)
    if gains["wrong_class"] >= NOTABLE and confusion.any():
        true, taken = (report["classes"][i] for i in np.unravel_index(confusion.argmax(), confusion.shape))
        yield (
            f"Check the labels of '{true}' and '{taken}', and add examples of '{true}'.",
            f"Wrong classes cost {100 * gains['wrong_class']:.1f} points of AP50. Most often, "
            f"'{true}' is detected as '{taken}' ({confusion.max()} of the objects).",
        )
    if gains["background"] >= NOTABLE:
        yield (
            "Add any missing labels, and add images of the things that the model mistakes for objects.",
            f"Detections where no object is labelled cost {100 * gains['background']:.1f} points of AP50.",
        )
