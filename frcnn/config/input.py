"""The config sections for the network's input size and for augmentation."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from frcnn.config.fields import (
    Count,
    Fraction,
    Pair,
    Positive,
    Section,
    Some,
    Whole,
)

MAX_INPUT_SIDE = 16384


class Input(Section):
    """The size and scale at which the network sees an image. The aspect ratio is always kept."""

    short_side: Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)] = 800
    """Images are resized so that their shorter side has this many pixels."""
    long_side: Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)] | None = None
    """The most pixels on the longer side. `null` is 5/3 of `short_side`: 1000 for 600, and 1333 for 800."""
    pad_multiple: Count = 32
    """The height and width of a batch are padded to a multiple of this number."""
    resize: Literal["antialias", "torchvision"] = "antialias"
    """The resizing method. Both are bilinear, but `torchvision` does not antialias and rounds sizes down."""
    tile: Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)] | None = None
    """Cut images into [tiles](inference.md#large-images) of this many pixels a side, instead of resizing."""
    tile_overlap: Annotated[float, Field(gt=0, le=0.5)] = 0.25
    """How much neighbouring tiles overlap, as a share of a tile's side."""
    tile_zoom: Annotated[float, Field(gt=0, le=8)] = 1.0
    """Tiles are resized by this factor before the network sees them."""
    pixel_range: tuple[float, float] | Literal["per_image"] | None = None
    """The values `[black, white]` of [16-bit and float images](datasets.md#images). `null` fits them."""

    @property
    def fixed_range(self) -> tuple[float, float] | None:
        """The black and white levels of all images, or None if each image is scaled by its own values."""
        return self.pixel_range if isinstance(self.pixel_range, tuple) else None

    @property
    def longest(self) -> int:
        """The most pixels on the longer side, with the default filled in."""
        return self.long_side or round(self.short_side * 5 / 3)

    @property
    def overlap(self) -> int:
        """The overlap between neighbouring tiles, in pixels."""
        return math.ceil((self.tile or 0) * self.tile_overlap)

    @property
    def zoom_in_thousandths(self) -> float:
        """`tile_zoom` times 1000. This is usually a whole number, so sizes round alike in any precision."""
        return round(self.tile_zoom * 1000, 6)

    @property
    def usual_side(self) -> float:
        """The shorter side of the network's input, for a resized image or for a tile."""
        return self.short_side if self.tile is None else self.tile * self.tile_zoom

    @field_validator("pixel_range", mode="wrap")
    @classmethod
    def _black_and_white(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        with suppress(ValidationError):
            result = validate(value.split(",") if isinstance(value, str) and "," in value else value)
            if not isinstance(result, tuple) or result[0] < result[1]:
                return result
        raise ValueError(f"give [low, high], per_image, or null to have it fitted, not {value!r}")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.long_side is not None and self.long_side < self.short_side:
            raise ValueError(
                f"long_side ({self.long_side}) is below short_side ({self.short_side}); raise long_side"
            )
        if self.tile is None and self.tile_zoom != 1:
            raise ValueError("tile_zoom applies only to tiles; set tile too, or set tile_zoom to 1")
        return self


class Augment(Section):
    """Random changes to the training images."""

    flip: Fraction = 0.5
    """The probability of a left-right flip."""
    vertical_flip: Fraction = 0.0
    """The probability of an upside-down flip."""
    quarter_turns: Fraction = 0.0
    """The probability that an image is turned by a random one of 0°, 90°, 180° and 270°. Set 1 for images
    that have no "up"."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Each image is rotated about its centre by a random angle of up to this many degrees, either way."""
    multi_scale: Some[Positive] = (1.0,)
    """Each step multiplies the input size by one of these factors, chosen at random."""
    scale_jitter: Pair | None = None
    """`[low, high]`: each image is zoomed by a factor from this range, then cropped to the input size."""
    color_jitter: Fraction = 0.0
    """Brightness, contrast and saturation are each multiplied by a random factor within 1 ± this value."""
    mosaic: Fraction = 0.0
    """The probability that an image is joined with three others, each cropped to fill one corner."""
    full_strength_epochs: Whole = 0
    """A run of fewer epochs than this gets weaker scale jitter, colour jitter and mosaic."""
    plain_end: Fraction = 0.0
    """The share of the run, at its end, in which scale jitter, colour jitter and mosaic are turned off."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.scale_jitter is not None and self.scale_jitter[0] > self.scale_jitter[1]:
            raise ValueError("scale_jitter is [low, high]; swap the two numbers")
        if max(*self.multi_scale, *self.scale_jitter or (1,)) > 8:
            raise ValueError("multi_scale and scale_jitter are factors up to 8, such as 1.25, not pixels")
        return self
