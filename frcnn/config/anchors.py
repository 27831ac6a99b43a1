"""The `anchors` section, and the shapes that each way of writing it stands for."""

import math
from typing import Self

from pydantic import model_validator

from frcnn.config.fields import Count, Fraction, Pair, Positive, Section, Some

Shape = tuple[float, float]  # width, height
SHAPE_KEYS = ("sizes", "scales", "octave_base_scale", "shapes")


class Anchors(Section):
    """A section, `auto`, or a [preset](anchors.md#presets)'s name. With no size given, the scale is 8."""

    auto: bool = False
    """Fit the anchors to the training split, unless those given here are as good. `anchors: auto` sets it."""
    strides: Some[int] = (4, 8, 16, 32, 64)
    """The pyramid levels that carry anchors, by stride. Levels that nothing reads are not computed."""
    sizes: Some[Some[Positive]] | None = None
    """Square roots of the areas, in pixels: one size or one list for each level. A single level takes all."""
    scales: Some[Positive] | None = None
    """Sizes as multiples of each level's base size."""
    octave_base_scale: Positive | None = None
    """MMDetection's name for a single scale that `scales_per_octave` divides."""
    base_sizes: Some[Positive] | None = None
    """One for each level. `null` means the strides."""
    scales_per_octave: Count = 1
    """n turns each size into n sizes, spaced by 2^(1/n)."""
    ratios: Some[Positive] = (0.5, 1.0, 2.0)
    """Height over width. Every size is used at every ratio."""
    shapes: Some[Some[Pair]] | None = None
    """For each level, a list of `[width, height]`, in place of sizes and ratios."""
    center_offset: Fraction = 0.0
    """The anchors of cell i are centred at i × stride + this × base size."""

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
        return self.base_sizes or self.strides

    def level_shapes(self) -> list[list[Shape]]:
        """The anchors of one cell, for each level."""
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
        """On one level. The heads have outputs for this many."""
        return max(map(len, self.level_shapes()))

    def _level_sizes(self) -> list[tuple[float, ...]]:
        if self.sizes is None:
            scales = self.scales or (self.octave_base_scale or 8,)
            return [tuple(base * scale for scale in scales) for base in self.level_bases()]
        return [sum(self.sizes, ())] if len(self.strides) == 1 else list(self.sizes)
