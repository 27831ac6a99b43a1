"""Advice that `frcnn explain` cannot test, because it needs more training or work on the labels.

Every `report` argument is in the form of `explain --json`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from frcnn.config import Config, as_overrides
from frcnn.data.problems import counted
from frcnn.evaluation.metrics import ap_name, leading
from frcnn.explain.commands import Commands
from frcnn.explain.funnel import Funnel
from frcnn.explain.subject import Changes
from frcnn.explain.trial_settings import scaled_input
from frcnn.explain.trials import differing

NOTABLE = 0.03  # a cause gets advice if it costs this much AP50, or this share of the objects
SMALL_SIDE = 16  # pixels at the input size
LARGER = 1.5  # the factor on the input size that is recommended for small objects
GOOD_FIT, OVERFIT = 0.85, 0.15  # the AP50 on the training images, and its lead over the scored images
AUGMENTATION = {"scale_jitter": (0.6, 1.6), "color_jitter": 0.3, "mosaic": 0.5}  # as in the default recipe
LABELS_TO_CHECK = 24


class Suggestion(NamedTuple):
    action: str
    evidence: str
    command: str


def retraining_advice(
    report: Mapping[str, Any], funnel: Funnel, config: Config, commands: Commands
) -> list[dict[str, str]]:
    """Return each recommended action, with its evidence and its command."""
    if not report["objects"]:
        return []
    suggestions = [
        *_on_object_sizes(report, funnel, config, commands),
        *_on_the_fit(report, config, commands),
        *_on_labels(report, commands),
    ]
    return [each._asdict() for each in suggestions]


def _on_object_sizes(
    report: Mapping[str, Any], funnel: Funnel, config: Config, commands: Commands
) -> Iterator[Suggestion]:
    """Yield advice on a larger input for small objects, and on anchors that miss many objects."""
    objects, new_anchors = report["objects"], {"anchors": "auto"}
    small, found = np.sqrt(funnel.shapes.prod(axis=1)) < SMALL_SIDE, funnel.passed == len(funnel.steps)
    are_many = (small & ~found).sum() >= NOTABLE * objects
    larger = differing(scaled_input(config, LARGER), config)
    if larger and are_many and (small.all() or found[small].mean() < found.mean() - 0.05):
        rest = "" if small.all() else f", and {found[~small].mean():.0%} for the larger objects"
        yield Suggestion(
            f"Train at a larger size, with {_words(larger)}.",
            f"Recall is {found[small].mean():.0%} for the {counted(small.sum(), 'object')} "
            f"under {SMALL_SIDE} px in the network's input{rest}.",
            commands.train(larger | new_anchors),
        )
    if (lost := report["lost"]["anchors"]) >= NOTABLE * objects:
        yield Suggestion(
            f"Train with anchors that are fitted to the data, with {_words(new_anchors)}.",
            f"No anchor covers {lost} of the {counted(objects, 'object')}.",
            commands.train(new_anchors),
        )


def _on_the_fit(report: Mapping[str, Any], config: Config, commands: Commands) -> Iterator[Suggestion]:
    """Yield advice for a model that fits its training images too little, or much better than other images."""
    if not (seen := report["training_split"]) or seen["ap50"] is None:
        return
    own, unseen, name = seen["ap50"], leading(report["metrics"])["ap50"], ap_name(report["metrics"])
    if own < GOOD_FIT:
        train = config.train
        longer = {"train.steps": 2 * train.steps} if train.steps else {"train.epochs": 2 * train.epochs}
        yield Suggestion(
            f"Continue training for twice as long, with {_words(longer)}.",
            f"Even on the training images, the {name}50 is only {own:.1%}.",
            commands.train(longer),
        )
    if own - unseen > OVERFIT:
        evidence = (
            f"The {name}50 falls from {own:.1%} on the training images to {unseen:.1%} on the scored ones."
        )
        yield Suggestion(
            f"Double the training set, by labelling {counted(seen['all_images'], 'more image')}. "
            "This command ranks a folder of new images, and writes labels for you to correct.",
            evidence,
            commands.predict({}, "--format", "yolo", images="NEW_IMAGES"),
        )
        if off := {
            f"augment.{key}": on for key, on in AUGMENTATION.items() if not getattr(config.augment, key)
        }:
            yield Suggestion(
                f"Train with more augmentation, with {_words(off)}.", evidence, commands.train(off)
            )


def _on_labels(report: Mapping[str, Any], commands: Commands) -> Iterator[Suggestion]:
    """Yield advice on classes that are confused with each other, and on labels that may be wrong."""
    classes, ap50 = report["classes"], f"{ap_name(report['metrics'])}50"
    costs = {each["kind"]: each["ap50_gain"] for each in report["error_costs"]}
    confusion = np.array(report["confusion"])[:-1, :-1]
    np.fill_diagonal(confusion, 0)
    confusion[np.isin(classes, report["rare_classes"])] = 0
    if costs["wrong_class"] >= NOTABLE and confusion.any():
        true, taken = (classes[i] for i in np.unravel_index(confusion.argmax(), confusion.shape))
        yield Suggestion(
            f"Check the labels of '{true}' and '{taken}'. If you do not need to tell these classes apart, "
            "this command trains them as one class.",
            f"Wrong classes cost {100 * costs['wrong_class']:.1f} points of {ap50}, over all classes. "
            f"The most common mistake is '{true}' detected as '{taken}', "
            f"with {counted(confusion.max(), 'object')}.",
            commands.train({"data.rename": {true: taken}}),
        )
    if suspects := len(report["suspect_labels"]):
        evidence = "The model disagrees most strongly with these labels."
        if costs["background"] >= NOTABLE:
            evidence += (
                f" Detections on the background cost {100 * costs['background']:.1f} points of {ap50}."
            )
        yield Suggestion(
            f"Check the first {counted(min(suspects, LABELS_TO_CHECK), 'label')} in the report's section "
            "“Labels that are probably wrong”. Correct any wrong ones in your dataset, and train again.",
            evidence,
            commands.train({}),
        )


def _words(changes: Changes) -> str:
    return " ".join(as_overrides(changes))
