"""The rules that choose the model size, flips, batch size, learning rate and validation interval."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from frcnn.autoconfig.choices import Choice, is_stated
from frcnn.config import Config, flatten, load_config
from frcnn.data.records import Record

MEDIUM = "custom"  # the shipped config that the other sizes are compared with
MIN_BATCH, MAX_GPU_BATCH, ENOUGH_STEPS = 2, 16, 1000
VALIDATION_SHARE, MAX_VALIDATIONS = 0.05, 10
TEXT_CLASSES = {
    "char",
    "character",
    "digit",
    "handwriting",
    "letter",
    "paragraph",
    "text",
    "textline",
    "word",
}
WORDS_PER_PAGE, WORD_ASPECT = 30, 2


class ModelSize(NamedTuple):
    """One size of the default model. Its cost and accuracy are relative to the medium size."""

    name: str  # the shipped config that defines this size
    cost: float  # the time of a training step
    accuracy: float  # the factor on `expected_gain`; docs/automatic.md says which values were fitted

    def settings(self) -> dict[str, Any]:
        """Return the config keys that select this model: its backbone, and any changes to custom.yaml."""
        own, medium = _shipped_settings(self.name), _shipped_settings(MEDIUM)
        return {key: value for key, value in own.items() if key == "model.backbone" or value != medium[key]}


SIZES = (ModelSize("custom_small", 0.5, 0.91), ModelSize(MEDIUM, 1, 1), ModelSize("custom_large", 3.5, 1.12))


@cache
def _shipped_settings(name: str) -> Mapping[str, Any]:
    return flatten(load_config(name).model_dump(mode="json"))


def size_is_free(config: Config) -> bool:
    """Return whether frcnn may choose the model size, because the user has not chosen a model.

    If the backbone is not that of `custom.yaml`, the user chose another config, such as `custom_small.yaml`.
    """
    given = is_stated(config, "model.backbone", "model.pretrained_file") or config.train.init_from
    return not given and config.model.backbone == _shipped_settings(MEDIUM)["model.backbone"]


def rates_for_backbone(config: Config) -> Choice | None:
    """Return the learning rates of the small or large size, if the config has that size's backbone."""
    for size in SIZES:
        if (settings := size.settings()).get("model.backbone") == config.model.backbone:
            rates = {key: value for key, value in settings.items() if key.startswith("train.")}
            return Choice(rates, f"These rates are from {size.name}.yaml, which has the same backbone.")
    return None


def no_flip(records: Sequence[Record], classes: Sequence[str]) -> Choice | None:
    """Return a choice that turns flips off, if the labels suggest that a mirrored image would be wrong."""
    words = [set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())) for name in classes]
    boxes = np.concatenate([record.objects.boxes for record in records])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    if sided := [name for name, own in zip(classes, words, strict=True) if own & {"left", "right"}]:
        reason = f"A flip would swap left and right, which matters for the class '{sided[0]}'."
    elif any(own and {word.removesuffix("s") for word in own} <= TEXT_CLASSES for own in words):
        reason = "The class names suggest that the objects are text, which must not be mirrored."
    elif _are_characters(classes):
        reason = "The classes are letters or digits, which must not be mirrored."
    elif len(boxes) >= WORDS_PER_PAGE * len(records) and np.mean(widths >= WORD_ASPECT * heights) > 0.5:
        reason = "Each image has many wide boxes. They are probably text, which must not be mirrored."
    else:
        return None
    return Choice({"augment.flip": 0}, reason)


def _are_characters(classes: Sequence[str]) -> bool:
    """Return whether at least ten classes, and at least half of them, are single characters.

    Classes without names are numbered, so all-numeric names count only if there are exactly ten.
    """
    single = [name for name in classes if len(name) == 1]
    numbered = all(name.isdigit() for name in classes) and len(classes) != 10
    return len(single) >= max(10, len(classes) / 2) and not numbered


def batch_options(config: Config, processes: int, on_gpu: bool) -> list[int]:
    """Return the batch sizes to choose from, smallest first. Each divides evenly among the processes."""
    given, unit = config.train.batch_size, processes * config.train.accumulate
    if is_stated(config, "train.batch_size"):
        return [given]
    if config.train.steps and not config.train.length_is_from_budget:
        # With a fixed number of steps, another batch size would change how many images are trained on.
        return [unit * math.ceil(given / unit)]
    least = max(unit, MIN_BATCH)
    most = max(least, given, MAX_GPU_BATCH * on_gpu)
    return [least << doublings for doublings in range((most // least).bit_length())]


def batch_for(images: float, options: Sequence[int]) -> Choice:
    """Return the largest batch size that leaves enough steps in a run that trains on `images` images."""
    size = max((size for size in options if images / size >= ENOUGH_STEPS), default=options[0])
    if size < options[-1]:
        return Choice({"train.batch_size": size}, "A larger batch would leave too few steps.")
    return Choice({"train.batch_size": size}, "This is the usual batch size for this machine.")


def lr_for(config: Config, chosen: Mapping[str, Any]) -> Choice | None:
    """Return a new learning rate if the optimiser or the batch size differs from the shipped config's.

    `chosen` holds the settings that were chosen so far, which the config does not have yet.
    """
    optimizer, medium = config.train.optimizer, _shipped_settings(MEDIUM)
    if optimizer == "sgd":  # The shipped rate suits only AdamW and Muon.
        return Choice({"train.lr": None}, f"The default learning rate of {optimizer} is used.")
    lr, usual_batch = chosen.get("train.lr", config.train.lr), medium["train.batch_size"]
    batch = chosen.get("train.batch_size", config.train.batch_size)
    if lr is None or batch == usual_batch:
        return None
    return Choice(
        {"train.lr": float(f"{lr * math.sqrt(batch / usual_batch):.3g}")},
        f"The rate is {lr:g} for a batch of {usual_batch}, and scales with the batch size's square root.",
    )


def validation_interval(epochs: float, seconds: float, scoring_seconds: float) -> Choice:
    """Return how often to validate in a run of `epochs` epochs, whose steps take `seconds` in all."""
    count = min(int(VALIDATION_SHARE * seconds / scoring_seconds), MAX_VALIDATIONS - 1)
    every = math.ceil(epochs / (count + 1))
    if not count or every >= epochs:
        return Choice({"eval.every": 0}, "The run is short, so only its final weights are scored.")
    reason = f"At this interval, validations take at most {VALIDATION_SHARE:.0%} of the time."
    return Choice({"eval.every": every}, reason)
