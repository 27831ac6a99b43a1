"""The rules for the model's size, flips, the batch, the learning rate and validation."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frcnn.autoconfig.choices import Choice, is_stated
from frcnn.config import Config, load_config
from frcnn.config.loading import flatten
from frcnn.data.records import Record

USUAL = "custom"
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
    name: str  # of its shipped config
    cost: float  # of a training step, beside the usual size's
    accuracy: float  # a rule of thumb, likewise, when both have trained for long

    def settings(self) -> dict[str, Any]:
        """Where its config differs from the usual one."""
        own, usual = (flatten(load_config(name).model_dump(mode="json")) for name in (self.name, USUAL))
        return {key: value for key, value in own.items() if value != usual[key]}


SIZES = (ModelSize("custom_small", 0.45, 0.88), ModelSize(USUAL, 1, 1), ModelSize("custom_large", 3, 1.12))


def size_is_free(config: Config) -> bool:
    """Another backbone than the usual one comes from the config of another size."""
    given = is_stated(config, "model.backbone", "model.pretrained_file") or config.train.init_from
    return not given and config.model.backbone == load_config(USUAL).model.backbone


def rates_for_backbone(config: Config) -> Choice | None:
    """A backbone that was named or inherited learns at the rates of the size that has it."""
    for size in SIZES:
        if (settings := size.settings()).get("model.backbone") == config.model.backbone:
            rates = {key: value for key, value in settings.items() if key.startswith("train.")}
            return Choice(rates, f"As in {size.name}.yaml, which has this backbone.")
    return None


def no_flip(records: Sequence[Record], classes: Sequence[str]) -> Choice | None:
    """Where the labels show that a mirror image would be wrong."""
    words = [set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())) for name in classes]
    boxes = np.concatenate([record.objects.boxes for record in records])
    widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
    if sided := [name for name, own in zip(classes, words, strict=True) if own & {"left", "right"}]:
        reason = f"A flip would swap left and right, as in the class '{sided[0]}'."
    elif any(own and {word.removesuffix("s") for word in own} <= TEXT_CLASSES for own in words):
        reason = "The classes name text, which is never mirrored."
    elif _are_characters(classes):
        reason = "The classes are characters, which are never mirrored."
    elif len(boxes) >= WORDS_PER_PAGE * len(records) and np.mean(widths >= WORD_ASPECT * heights) > 0.5:
        reason = "Many wide boxes in each image look like text, which is never mirrored."
    else:
        return None
    return Choice({"augment.flip": 0}, reason)


def _are_characters(classes: Sequence[str]) -> bool:
    """Classes without names are numbered too, so digits count only where they are just the ten."""
    single = [name for name in classes if len(name) == 1]
    numbered = all(name.isdigit() for name in classes) and len(classes) != 10
    return len(single) >= max(10, len(classes) / 2) and not numbered


def batch_sizes(config: Config, processes: int, on_gpu: bool) -> list[int]:
    """Those to choose from, which all divide among the processes."""
    usual, unit = config.train.batch_size, processes * config.train.accumulate
    if is_stated(config, "train.batch_size"):
        return [usual]
    if config.train.steps and not config.train.length_is_from_budget:  # the batch decides how much is seen
        return [unit * math.ceil(usual / unit)]
    least = max(unit, MIN_BATCH)
    most = max(least, usual, MAX_GPU_BATCH * on_gpu)
    return [least << doublings for doublings in range((most // least).bit_length())]


def batch_for(images: float, options: Sequence[int]) -> Choice:
    """A short run gains more from many steps than from steady ones."""
    size = max((size for size in options if images / size >= ENOUGH_STEPS), default=options[0])
    reason = "A larger batch would leave too few steps." if size < options[-1] else "It suits this machine."
    return Choice({"train.batch_size": size}, reason)


def lr_for(config: Config) -> Choice | None:
    """The shipped rates are for the usual config's optimiser and batch."""
    train, usual = config.train, load_config(USUAL).train
    if train.optimizer != usual.optimizer:
        return Choice({"train.lr": None}, f"The default for {train.optimizer}.")
    if train.lr is None or train.batch_size == usual.batch_size:
        return None
    power, rule = (0.5, "the root of ") if train.optimizer == "adamw" else (1, "")
    lr = float(f"{train.lr * (train.batch_size / usual.batch_size) ** power:.3g}")
    return Choice(
        {"train.lr": lr}, f"{train.lr:g} suits a batch of {usual.batch_size}; scaled by {rule}the batch."
    )


def validation_interval(epochs: float, seconds: float, scoring_seconds: float) -> Choice:
    count = min(int(VALIDATION_SHARE * seconds / scoring_seconds), MAX_VALIDATIONS - 1)
    every = math.ceil(epochs / (count + 1))
    if not count or every >= epochs:
        return Choice({"eval.every": 0}, "The run is too short to score more than its final weights.")
    return Choice({"eval.every": every}, f"Validations take at most {VALIDATION_SHARE:.0%} of the time.")
