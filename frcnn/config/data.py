"""The `data` section."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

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
    "createml",
    "huggingface",
]


class DataSection(Section):
    """Where the dataset is. See [datasets](datasets.md)."""

    root: Annotated[tuple[UserPath, ...], Field(min_length=1)] | UserPath | None = None
    """The dataset's folder or zip, or a list of them. A relative path starts at the working directory."""
    format: FormatName | None = None
    """Needed only when the same images have labels in more than one format."""
    rename: dict[ClassName, ClassName] = Field(default={})
    """New names for classes, such as `{kitten: cat}`. Classes that get one name are merged."""
    drop: Many[ClassName] = ()
    """Classes to leave out, by their names in the labels. Their objects count as background."""
    ignore: Many[ClassName] = ()
    """Classes that mark regions to ignore. In training and scoring they are neither object nor background."""
    class_attribute: str | None = None
    """Which of VIA's region attributes, or of a CSV file's columns, is the class. `null` finds it."""
    train: Some[SplitName] | None = None
    """The split, or list of splits, to train on. `null` finds it by name."""
    val: Some[SplitName] | None = None
    """The split, or list of splits, to score. `null` finds it by name, or else holds images out."""
    holdout: OpenFraction = 0.2
    """The share of the training images held out when there is no validation split."""
    group: str | None = None
    """A regular expression. Images whose paths give the same match stay on one side of a holdout."""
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
    """Processes that load images, or threads at inference. `null` is 1 on a CPU, and up to 8 per GPU."""

    @property
    def roots(self) -> tuple[Path, ...]:
        return (self.root,) if isinstance(self.root, Path) else self.root or ()

    def resolved(self) -> "DataSection":
        """With roots that hold from any working directory."""
        roots = tuple(root.resolve() for root in self.roots)
        return self.model_copy(update={"root": roots[0] if len(roots) == 1 else roots or None})

    @property
    def location(self) -> str:
        """For a message."""
        return " + ".join(map(str, self.roots)) or "The data"
