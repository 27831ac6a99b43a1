"""The `data` section of the config."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from frcnn.config.fields import (
    Many,
    OpenFraction,
    Section,
    Some,
    SplitName,
    UserPath,
    Whole,
)

ClassName = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
FormatName = Literal[
    "voc",
    "coco",
    "yolo",
    "cvat",
    "labelme",
    "labelme_xml",
    "labelstudio",
    "via",
    "csv",
    "kitti",
    "visdrone",
    "createml",
    "huggingface",
    "dota",
    "instance_png",
]


class DataSection(Section):
    """Where the dataset is, and how its labels are read. See [datasets](datasets.md)."""

    root: Annotated[tuple[UserPath, ...], Field(min_length=1)] | UserPath | None = None
    """The dataset's folder or zip, or a list of them. A relative path starts at the working directory."""
    format: FormatName | None = None
    """The label format. It is needed only when the same images have labels in more than one format."""
    rename: dict[ClassName, ClassName] = Field(default={})
    """New names for classes, such as `{kitten: cat}`. Classes that get the same name are merged."""
    drop: Many[ClassName] = ()
    """Classes to leave out, by their names in the labels. Their objects count as background."""
    ignore: Many[ClassName] = ()
    """Classes that mark regions to ignore. In training and scoring they are neither object nor background."""
    class_attribute: str | None = None
    """The VIA region attribute or the CSV column that holds the class. `null` finds it by its name."""
    mask_values: Literal["objects", "classes"] | None = None
    """What each value in a [PNG mask](datasets.md#png-masks) stands for: one object, or a class whose
    separate regions are the objects. `null` means `objects`, but stops the run if many values
    cover several regions."""
    train: Some[SplitName] | None = None
    """The split, or list of splits, to train on. `null` finds the training split by its name."""
    val: Some[SplitName] | None = None
    """The split or splits to score, or `holdout`. `null` finds one by its name, or else draws a holdout."""
    holdout: OpenFraction = 0.2
    """The share of the training images that is held out for validation, when there is no such split."""
    group: str | None = None
    """A regular expression. Images whose paths give the same match stay on one side of a holdout."""
    difficult: Literal["ignore", "train"] = "ignore"
    """Whether training ignores or learns VOC's and DOTA's difficult objects. Scoring always ignores them."""
    on_size_mismatch: Literal["stop", "keep", "rescale"] = "stop"
    """What to do when the labels record a wrong image size: stop, or keep or rescale the boxes."""
    on_outside: Literal["stop", "clip"] = "stop"
    """What to do when more than half of a box lies outside its image: stop, or clip the box."""
    on_bad_shape: Literal["stop", "box"] = "stop"
    """What `task: masks` and `task: rotated` do with a faulty polygon or mask: stop, or use only its box."""
    on_missing_image: Literal["stop", "skip"] = "stop"
    """What to do when labels or a split list refer to a missing image: stop, or leave that image out."""
    on_crowd: Literal["ignore", "object"] | None = None
    """How to treat COCO's crowd boxes. `null` ignores them, but stops if most boxes of a class are crowds."""
    on_unlabelled: Literal["skip", "background"] | None = None
    """What to do with an image that has no label file: leave it out, or use it as background.
    `null` means `background` for YOLO and `skip` for other formats, but stops if most images have no file."""
    on_empty: Literal["background", "skip"] = "background"
    """What to do with an image whose labels list no object: use it as background, or leave it out."""
    workers: Whole | None = None
    """The number of image loaders: processes in training, and threads in inference.
    `null` means 1 on a CPU, and up to 8 for each GPU."""

    @field_validator("group")
    @classmethod
    def _is_regular_expression(cls, group: str | None) -> str | None:
        try:
            re.compile(group or "")
        except re.error as error:
            raise ValueError(f"this is not a valid regular expression ({error})") from error
        return group

    @property
    def roots(self) -> tuple[Path, ...]:
        """`root` as a tuple of paths, which is empty if it is not set."""
        return (self.root,) if isinstance(self.root, Path) else self.root or ()

    def resolved(self) -> "DataSection":
        """Return a copy with absolute paths in `root`."""
        roots = tuple(root.resolve() for root in self.roots)
        return self.model_copy(update={"root": roots[0] if len(roots) == 1 else roots or None})

    @property
    def location(self) -> str:
        """The dataset's paths as text, for use in a message."""
        return " + ".join(map(str, self.roots)) or "The data"
