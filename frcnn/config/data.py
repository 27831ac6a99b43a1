"""The `data` section."""

from typing import Literal

from frcnn.config.fields import (
    OpenFraction,
    Section,
    Some,
    SplitName,
    UserPath,
    Whole,
)


class Data(Section):
    """Where the dataset is. See [datasets](datasets.md)."""

    root: UserPath | None = None
    """The dataset's folder. A relative path starts at the working directory."""
    format: Literal["voc", "coco", "yolo"] | None = None
    """Needed only when the folder holds labels in more than one format."""
    train: Some[SplitName] | None = None
    """The split, or list of splits, to train on. `null` finds it by name."""
    val: Some[SplitName] | None = None
    """The split, or list of splits, to score. `null` finds it by name, or else holds images out."""
    holdout: OpenFraction = 0.2
    """The share of the training images held out when there is no validation split."""
    difficult: Literal["ignore", "train"] = "ignore"
    """Whether training ignores VOC's difficult objects or learns them. Scoring always ignores them."""
    on_size_mismatch: Literal["stop", "keep", "rescale"] = "stop"
    """When a recorded size is not the image's: stop, keep the boxes as written, or rescale them."""
    on_outside: Literal["stop", "clip"] = "stop"
    """When more than half of a box lies outside its image: stop, or clip it."""
    on_missing_image: Literal["stop", "skip"] = "stop"
    """When labels have no image file: stop, or leave them out."""
    on_crowd: Literal["ignore", "object"] | None = None
    """What COCO's crowds are. `null` ignores them, but stops where they are most of a class."""
    on_unlabelled: Literal["skip", "background"] | None = None
    """For images with no label file. `null` is `background` for YOLO, else `skip`, but stops if most are."""
    workers: Whole | None = None
    """Processes that load images. `null` is one on a CPU, and up to 8 for each GPU."""
