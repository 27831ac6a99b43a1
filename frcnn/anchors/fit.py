"""Choosing anchor shapes and pyramid levels together. docs/anchors.md explains the method.

Shapes: N sampled boxes, K candidate anchors. An anchor here is a row `width, height, stride`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from frcnn.anchors.recall import AnchorRecall, BoxSet, anchor_recall, grid_ious
from frcnn.config import Config
from frcnn.config.anchors import SHAPE_KEYS, Anchors
from frcnn.config.input import Augment, Input
from frcnn.config.presets import presets

STRIDES, ONE_STAGE_STRIDES = (4, 8, 16, 32, 64), (8, 16, 32, 64, 128)
SAMPLES = 6000
# The anchors that suit a level, in cells: limits on the square root of the area, and on the longer side.
MIN_SIZE, MAX_SIZE, MAX_SIDE = 3, 12, 32
MAX_SHAPES, MAX_SHAPES_ON_ONE_MAP = 6, 12  # on each level of a pyramid, and without a pyramid
MIN_GAIN = 0.002  # one more anchor must raise the mean of `_match_quality` by at least this
NEGLIGIBLE = 0.02  # the share of objects that may be too small for the finest level that is kept
SMALL_SIDE, SMALL_SHARE = 8, 0.1


class Fit(NamedTuple):
    """The chosen anchors, and the recall of the given anchors and of the chosen ones."""

    anchors: Anchors
    before: AnchorRecall
    after: AnchorRecall
    changed: bool  # False when the given anchors were as good, and were kept


def fit_anchors(objects: BoxSet, config: Config) -> Fit:
    """Return the anchor shapes and pyramid levels that cover the `objects` best.

    The levels stay as they are if the model has no pyramid, or if the user gave strides but no sizes.
    """
    given = config.anchors.model_copy(update={"auto": False})
    if not config.model.fpn and len(given.strides) > 1:
        given = presets()["paper"]
    stated = config.stated().get("anchors", {})
    fixed = not config.model.fpn or ("strides" in stated and stated.keys().isdisjoint(SHAPE_KEYS))
    sample = _draw_sample(objects, config.augment, np.random.default_rng(config.seed))
    strides = given.strides if fixed else _pyramid_strides(sample, config.model.detector)
    chosen = _refine(sample, _choose(sample, strides), strides)
    if fixed:  # a level that no object needs gets one square anchor
        idle = [(8 * stride, 8 * stride, stride) for stride in strides if stride not in chosen[:, 2]]
        chosen = np.array([*chosen, *idle])

    levels = sorted({int(stride) for stride in chosen[:, 2]})
    # The head is shared, so each of its outputs should mean a similar ratio on every level.
    chosen = chosen[np.argsort(chosen[:, 1] / chosen[:, 0], kind="stable")].round(1).clip(min=0.1)
    shapes = tuple(tuple((w, h) for w, h, stride in chosen.tolist() if stride == level) for level in levels)
    fitted = Anchors(strides=tuple(levels), shapes=shapes)

    before, after = anchor_recall(objects, given), anchor_recall(objects, fitted)
    gain, tighter = after.reach50 - before.reach50, after.mean_iou - before.mean_iou
    if gain > 0.01 or (gain >= 0 and tighter > 0.03):
        return Fit(fitted, before, after, changed=True)
    return Fit(given, before, before, changed=False)


def size_advice(objects: BoxSet, config: Input) -> str | None:
    """Return advice on the input size if many objects are too small for any anchor, and otherwise None."""
    sides = objects.shapes.min(axis=1)
    share = float((sides < SMALL_SIDE).mean())
    if share <= SMALL_SHARE:
        return None
    key, step = ("short_side", 32) if config.tile is None else ("tile_zoom", 0.25)
    now = getattr(config, key)
    enough = math.ceil(now * SMALL_SIDE / np.quantile(sides, SMALL_SHARE) / step) * step
    return (
        f"{share:.0%} of the objects are under {SMALL_SIDE} px across at input.{key}={now}, "
        f"which is too small for most anchors. input.{key}={enough} would lower that to {SMALL_SHARE:.0%}."
    )


def _draw_sample(objects: BoxSet, augment: Augment, rng: np.random.Generator) -> BoxSet:
    """Return a random sample of the objects to fit the anchors to.

    Rare classes and rare sizes are drawn more often, because AP gives every class the same weight. Each box
    is zoomed as in training and shifted, so that the fit does not depend on where it lies on the grid.
    """
    octaves = np.log2(objects.shapes.prod(axis=1).clip(min=1)).astype(int) // 2
    weights = np.bincount(objects.labels)[objects.labels] ** -0.5 * np.bincount(octaves)[octaves] ** -0.25
    drawn = objects.subset(rng.choice(len(weights), SAMPLES, p=weights / weights.sum()))
    low, high = augment.scale_jitter or (1, 1)
    zoom = rng.choice(augment.multi_scale, (SAMPLES, 1)) * rng.uniform(low, high, (SAMPLES, 1))
    shift = rng.uniform(0, STRIDES[-1], (SAMPLES, 2))
    return drawn._replace(
        boxes=drawn.boxes * zoom + np.tile(shift, 2), image_sizes=drawn.image_sizes * zoom + shift
    )


def _pyramid_strides(sample: BoxSet, detector: str) -> tuple[int, ...]:
    """Return the pyramid levels to choose from.

    Stride 4 costs three times as much as all other levels together, so it is used only where it is needed.
    Faster R-CNN needs it for any small objects: on stride 8, larger objects would fill the pre-NMS top-k.
    """
    shapes = sample.shapes
    small = np.sqrt(shapes.prod(axis=1)) <= MAX_SIZE * STRIDES[0]
    if detector == "retinanet":
        # RetinaNet's towers make stride 4 expensive. It is used if most objects are small, because they then
        # get four times as many good anchors. It is also used if many objects are too thin for stride 8.
        blurred = shapes.min(axis=1) < 1.5 * ONE_STAGE_STRIDES[0]
        return STRIDES if small.mean() > 0.5 or blurred.mean() > 0.2 else ONE_STAGE_STRIDES
    thin = shapes.min(axis=1) < 2 * STRIDES[1]
    return STRIDES if (small | thin).mean() > NEGLIGIBLE else STRIDES[1:]


def _suits(anchors: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """Return whether each anchor's size suits its level.

    No anchor is too small for the finest level, or too large for the coarsest level.
    """
    cells = anchors[:, :2] / anchors[:, 2:]
    size, side = np.sqrt(cells.prod(axis=1)), cells.max(axis=1)
    large_enough = (size >= MIN_SIZE) | (side > MAX_SIDE / 2) | (anchors[:, 2] == strides[0])
    small_enough = ((size <= MAX_SIZE) & (side <= MAX_SIDE)) | (anchors[:, 2] == strides[-1])
    return large_enough & small_enough


def _match_quality(sample: BoxSet, anchors: np.ndarray) -> np.ndarray:
    """Return the IoU `[N, K]` on the grid, plus a smooth bonus above 0.5 and a smaller bonus above 0.7."""
    ious = grid_ious(sample, anchors[:, :2], anchors[:, 2], np.zeros(len(anchors))).astype(np.float32)
    return ious + 0.5 * np.tanh((ious - 0.5) / 0.06) + 0.1 * np.tanh((ious - 0.7) / 0.06) + 0.6


def _choose(sample: BoxSet, strides: Sequence[int]) -> np.ndarray:
    """Return anchors that are chosen greedily, each time adding the candidate that helps most.

    The candidates are the boxes' own shapes, rounded to a third of an octave, on every level that suits them.
    """
    shapes = np.unique(np.exp2((np.log2(sample.shapes) * 3).round() / 3), axis=0)
    candidates = np.array([(w, h, stride) for stride in strides for w, h in shapes])
    candidates = candidates[_suits(candidates, strides)]
    quality = _match_quality(sample, candidates)

    room = MAX_SHAPES if len(strides) > 1 else MAX_SHAPES_ON_ONE_MAP
    chosen: list[int] = []
    best = np.zeros((len(quality), 1), np.float32)
    while True:
        used = (candidates[:, 2, None] == candidates[chosen, 2]).sum(axis=1)
        gains = (quality - best).clip(min=0).mean(axis=0) * (used < room)
        if chosen and gains.max() < MIN_GAIN:
            return candidates[chosen]
        chosen.append(int(gains.argmax()))
        best = np.maximum(best, quality[:, chosen[-1:]])


def _refine(sample: BoxSet, anchors: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """Improve each anchor's shape by hill climbing, and return the anchors that are still needed."""
    anchors, quality = anchors.copy(), _match_quality(sample, anchors)
    directions = np.array([(dw, dh, 0) for dw in (0, -1, 1) for dh in (0, -1, 1)])

    def without(index: int) -> np.ndarray:
        return np.delete(quality, index, axis=1).max(axis=1, initial=0, keepdims=True)

    for step in np.repeat([1 / 4, 1 / 8, 1 / 16, 1 / 32], 4):
        for index in range(len(anchors)):
            moves = anchors[index] * np.exp2(directions * step)
            moves = moves[_suits(moves, strides)]
            tried = _match_quality(sample, moves)
            winner = np.maximum(tried, without(index)).mean(axis=0).argmax()
            anchors[index], quality[:, index] = moves[winner], tried[:, winner]
    for index in reversed(range(len(anchors))):
        if len(anchors) > 1 and quality.max(axis=1).mean() - without(index).mean() < MIN_GAIN / 2:
            anchors, quality = np.delete(anchors, index, axis=0), np.delete(quality, index, axis=1)
    return anchors
