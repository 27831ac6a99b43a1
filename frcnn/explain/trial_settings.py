"""Choosing which inference settings to try, given where the objects were lost.

The list is short on purpose: with more trials, one of them is likelier to gain by chance.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np

from frcnn.config import Config
from frcnn.config.input import MAX_INPUT_SIDE
from frcnn.data.records import Record
from frcnn.explain.subject import Changes
from frcnn.inference.settings import LIMIT_CEILINGS

Ladder = list[Changes]  # ever larger changes, which are tried in order until AP falls

USUAL = Config()
NOTABLE = 0.01  # a funnel step's setting is tried if that step loses this share of the objects
MOST_FOR_SOFT_NMS = 1000  # Soft-NMS is not tried if the limit on detections is higher
OBJECTNESS_WEIGHT, VOTE_IOU = 0.3, 0.7  # the values that are tried if the setting is off
INPUT_KEYS = [f"input.{key}" for key in ("short_side", "long_side", "tile", "tile_zoom")]


def size_ladders(config: Config) -> list[Ladder]:
    """Return two lists of settings to try in order: growing input sizes, and then shrinking ones."""
    return [[scaled_input(config, factor) for factor in factors] for factors in ((1.25, 1.5, 2), (0.75, 0.5))]


def tile_ladder(config: Config, records: Sequence[Record]) -> Ladder:
    """Return tile settings, from twice the present scale up to the images' own resolution.

    The ladder is empty unless resizing shrinks the images to half their size or less.
    """
    size, sides = config.input, np.array([sorted((each.height, each.width)) for each in records])
    zoom = float(np.median(((size.short_side, size.longest) / sides).min(axis=1)))
    if size.tile or zoom > 0.5:
        return []
    zooms = [round(zoom * factor, 2) for factor in (2, 4, 8) if 0.01 <= zoom * factor < 0.8] + [1]
    tiles = [min(int(size.short_side / each), MAX_INPUT_SIDE) for each in zooms]
    return [{"input.tile": tile, "input.tile_zoom": each} for tile, each in zip(tiles, zooms, strict=True)]


def trained_input(trained: Config) -> Changes:
    """Return the input settings that the model was trained with."""
    return {key: attrgetter(key)(trained) for key in INPUT_KEYS}


def looser_filters(config: Config, lost: Mapping[str, float]) -> Changes:
    """Return looser settings for the filters that lose objects before the detection layer.

    `lost` is the share of the objects that each filter lost. `proposal.post_nms_test` rises with the other
    limits, so that the extra proposals are not removed again.
    """
    changes: Changes = {}
    if lost.get("pre_nms_top_k", 0) >= NOTABLE:
        changes |= _raised(config, "proposal.pre_nms_test")
    if lost.get("min_size", 0) >= NOTABLE:
        changes["proposal.min_size"] = min(config.proposal.min_size, USUAL.proposal.min_size)
    if lost.get("nms", 0) >= NOTABLE:
        changes["proposal.nms_iou"] = max(round((1 + config.proposal.nms_iou) / 2, 2), USUAL.proposal.nms_iou)
    if "post_nms_top_k" in lost and (changes or lost["post_nms_top_k"] >= NOTABLE):
        changes |= _raised(config, "proposal.post_nms_test")
    for key in ("proposal.min_objectness", "roi_head.cascade_min_score"):
        if lost.get(key.partition(".")[2], 0) >= NOTABLE:
            changes[key] = 0
    # A lower threshold also loosens the cascade's filter, so it cannot be tried on recorded candidates.
    if config.roi_head.cascade_min_score and lost.get("score", 0) >= NOTABLE:
        changes |= _lower_threshold(config)
    return changes


def with_objectness(config: Config) -> Changes:
    """Return the setting that makes the RPN's objectness a part of the score. A present weight is kept."""
    return {"detection.objectness_weight": config.detection.objectness_weight or OBJECTNESS_WEIGHT}


def detection_choices(config: Config, lost: Mapping[str, float]) -> list[list[Changes]]:
    """Return groups of alternative settings for the detection layer."""
    detection = config.detection
    kinds_of_nms: list[tuple[float | None, float]] = [(None, 0.3), (None, 0.5)]
    if lost["final_nms"] >= NOTABLE:
        kinds_of_nms.append((None, 0.7))
    if detection.max_detections <= MOST_FOR_SOFT_NMS:  # its memory grows with the square of the limit
        kinds_of_nms.append((0.5, 0.7))
    groups: list[list[Changes]] = [
        [{"detection.soft_nms_sigma": sigma, "detection.nms_iou": iou} for sigma, iou in kinds_of_nms]
    ]
    if config.task != "rotated":  # rotated boxes are not voted on
        groups.append([{"detection.vote_iou": None if detection.vote_iou else VOTE_IOU}])
    if lost["score"] >= NOTABLE and not config.roi_head.cascade_min_score:
        groups.append([_lower_threshold(config)])
    if lost["max_detections"] >= NOTABLE:
        groups.append([_raised(config, "detection.max_detections")])
    return groups


def _lower_threshold(config: Config) -> Changes:
    return {"detection.score_threshold": min(0.01, config.detection.score_threshold)}


def scaled_input(config: Config, factor: float) -> Changes:
    """Return input settings that make objects `factor` times as large. Tiles keep their input size."""
    size = config.input
    if size.tile:
        zoom = min(max(round(size.tile_zoom * factor, 2), 0.01), 8)
        return {
            "input.tile": min(max(int(size.usual_side / zoom), 32), MAX_INPUT_SIDE),
            "input.tile_zoom": zoom,
        }
    side = min(max(32, round(size.short_side * factor / 16) * 16), MAX_INPUT_SIDE)
    longer = size.long_side and min(round(size.long_side * side / size.short_side), MAX_INPUT_SIDE)
    return {"input.short_side": side, "input.long_side": longer}


def _raised(config: Config, key: str) -> Changes:
    """Return the limit `key` tripled, or at its default if that is higher, but not above its ceiling."""
    now = attrgetter(key)(config)
    return {key: max(now, min(max(3 * now, attrgetter(key)(USUAL)), LIMIT_CEILINGS[key]))}
