"""The config's `anchors` section, and its conversion to anchor shapes."""

import math
from typing import Self

from pydantic import model_validator

from frcnn.config.fields import Count, Fraction, Pair, Positive, Section, Some

AnchorShape = tuple[float, float]  # width, height
SHAPE_KEYS = ("sizes", "scales", "octave_base_scale", "shapes")


class Anchors(Section):
    """The anchor shapes on each pyramid level.

    In place of the section, you can write `auto` or the name of a [preset](anchors.md#presets). If no key
    gives a size, the anchors are 8 times the stride.
    """

    auto: bool = False
    """Fit the anchors to the training split, unless the given anchors are as good. `anchors: auto` is
    short for this."""
    strides: Some[int] = (4, 8, 16, 32, 64)
    """The strides of the pyramid levels that have anchors. Unused levels are not computed."""
    sizes: Some[Some[Positive]] | None = None
    """The square roots of the anchors' areas, in pixels. Give one size or one list for each level. If there
    is only one level, it gets all the sizes."""
    scales: Some[Positive] | None = None
    """The anchor sizes as multiples of each level's base size."""
    octave_base_scale: Positive | None = None
    """A single scale, to use with `scales_per_octave`. This is MMDetection's name for it."""
    base_sizes: Some[Positive] | None = None
    """The base size of each level, in pixels. `null` uses the strides."""
    scales_per_octave: Count = 1
    """A value of n turns each size into n sizes, each 2^(1/n) times the previous one."""
    ratios: Some[Positive] = (0.5, 1.0, 2.0)
    """The anchors' heights divided by their widths. Every size is used at every ratio."""
    shapes: Some[Some[Pair]] | None = None
    """For each level, a list of `[width, height]` in pixels. It replaces the sizes and ratios."""
    center_offset: Fraction = 0.0
    """The anchors of cell i are centred at i × stride + `center_offset` × base size."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if min(self.strides) <= 0:
            used = [stride for stride in self.strides if stride > 0] or [4, 8]
            raise ValueError(
                f"a stride must be above 0. To use only some levels, list only those: strides: {used}"
            )
        if list(self.strides) != sorted(set(self.strides)):
            raise ValueError("list each of the strides once, from small to large")
        given = [key for key in SHAPE_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the anchors' size; keep one of them")
        lists = {"base_sizes": self.base_sizes, "sizes": self._level_sizes(), "shapes": self.shapes}
        for key, entries in lists.items():
            if entries is not None and len(entries) != len(self.strides):
                raise ValueError(
                    f"{key} has {len(entries)} entries for the {len(self.strides)} strides "
                    f"{list(self.strides)}; give one entry for each stride"
                )
        return self

    def level_bases(self) -> tuple[float, ...]:
        """Return the base size of each level."""
        return self.base_sizes or self.strides

    def level_shapes(self) -> list[list[AnchorShape]]:
        """Return the widths and heights of one cell's anchors, for each level."""
        if self.shapes is not None:
            return [list(shapes) for shapes in self.shapes]
        steps = [2 ** (i / self.scales_per_octave) for i in range(self.scales_per_octave)]
        return [
            [
                (size * step / math.sqrt(ratio), size * step * math.sqrt(ratio))
                for ratio in self.ratios
                for size in sizes
                for step in steps
            ]
            for sizes in self._level_sizes()
        ]

    def most_shapes(self) -> int:
        """Return the largest number of shapes on any level. The heads have outputs for that many."""
        return max(map(len, self.level_shapes()))

    def _level_sizes(self) -> list[tuple[float, ...]]:
        if self.sizes is None:
            scales = self.scales or (self.octave_base_scale or 8,)
            return [tuple(base * scale for scale in scales) for base in self.level_bases()]
        return [sum(self.sizes, ())] if len(self.strides) == 1 else list(self.sizes)
