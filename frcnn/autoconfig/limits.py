"""Fitting counts to the data: the limits on proposals and detections, and the size of FreeAnchor's bags."""

import math
from collections.abc import Iterable, Sequence

import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.autoconfig.choices import Choice, is_stated, with_choices
from frcnn.config import Config, as_overrides
from frcnn.config.input import Input
from frcnn.data.loader.box_sets import training_box_set
from frcnn.data.loader.tiles import tiles
from frcnn.data.records import Record
from frcnn.stages.anchor_bags import AnchorBagLayer
from frcnn.structures.padded import PaddedInstances

BAG_IOU = 0.4  # a bag ends where the median object's anchors fall below this IoU
SAMPLED_BAGS = 400
PAPER_PRE_NMS = 12000  # NMS takes quadratic time, so only the most crowded images get a higher limit


def count_choices(config: Config, records: Sequence[Record]) -> list[Choice]:
    """Return the choices that fit FreeAnchor's bag size and the limits on boxes to the training images."""
    return [choice for choice in (_smaller_bags(config, records), _higher_limits(config, records)) if choice]


def with_limits_for(config: Config, records: Sequence[Record]) -> tuple[Config, str]:
    """Return the config with limits high enough for these images, and a message for the user.

    The message says which limits rose, and whether one is still too low. It is empty if neither is the case.
    """
    notes = []
    if raised := _higher_limits(config, records):
        config = with_choices(config, [raised])
        notes.append(f"{raised.reason} These limits were raised: {' '.join(as_overrides(raised.settings))}.")
    return config, " ".join([*notes, detection_limit_warning(config, records)]).strip()


def detection_limit_warning(config: Config, records: Iterable[Record]) -> str:
    """Return a warning if an image has more objects than `detection.max_detections`, or else ""."""
    objects, limit = most_objects(records, config.input), config.detection.max_detections
    if objects <= limit:
        return ""
    return (
        f"One {'tile' if config.input.tile else 'image'} has {objects} objects, but detection.max_detections "
        f"is {limit}, so some must be missed. Raise it to find them all."
    )


def most_objects(records: Iterable[Record], config: Input) -> int:
    """Return the largest number of objects in one image or, if the input is tiled, in one tile."""
    most = 0
    for record in records:
        boxes = record.objects.boxes[~record.objects.crowd]
        for window, _ in tiles(record.height, record.width, config) if len(boxes) > most else ():
            most = max(most, int(((boxes[:, 2:] >= window[:2]) & (boxes[:, :2] <= window[2:])).all(1).sum()))
    return most


def _higher_limits(config: Config, records: Iterable[Record]) -> Choice | None:
    """Return higher values for the limits that the most crowded image needs raised and frcnn may change."""
    objects, shapes = most_objects(records, config.input), config.anchors.most_shapes()
    # Before NMS, an easy object takes a place with every shape at several cells, and crowds out hard objects.
    wanted = {
        "proposal.pre_nms_train": 8 * objects,
        "proposal.pre_nms_test": max(8 * objects, min(5 * shapes * objects, PAPER_PRE_NMS)),
        "proposal.post_nms_train": 4 * objects,
        "proposal.post_nms_test": max(4 * objects, min(8 * objects, PAPER_PRE_NMS // 4)),
        "detection.max_detections": 1.5 * objects,
    }
    raised = {}
    for key, count in wanted.items():
        section_name, name = key.split(".")
        section, needed = getattr(config, section_name), math.ceil(count / 100) * 100
        if section_name == "proposal" and config.auto_limits:
            fixed = is_stated(config, key)
        else:
            fixed = name in section.model_fields_set
        if not fixed and needed > getattr(section, name):
            raised[key] = needed
    reason = f"One {'tile' if config.input.tile else 'image'} has {objects} objects."
    return Choice(raised, reason) if raised else None


def _smaller_bags(config: Config, records: Sequence[Record]) -> Choice | None:
    """Return a smaller bag size for FreeAnchor, if the usual bag would hold mostly poor anchors."""
    settings = config.free_anchor
    if not config.matches_freely or "bag_size" in settings.model_fields_set:
        return None
    objects = training_box_set(records, config)
    sample = objects.subset(slice(None, None, math.ceil(len(objects.boxes) / SAMPLED_BAGS)))
    width, height = sample.image_sizes.max(axis=0).tolist()
    anchors = grid_for_image(config.anchors, height, width).boxes
    boxes, labels = torch.tensor(sample.boxes[None]).float(), torch.tensor(sample.labels[None])
    gt, usable = PaddedInstances.ground_truth(boxes, labels), torch.ones(1, len(anchors), dtype=torch.bool)
    ious = AnchorBagLayer(bag_size=settings.bag_size).fill(anchors, usable, gt).ious[0]
    size = 5 * max(1, round(int((ious.median(dim=0).values >= BAG_IOU).sum()) / 5))
    if size >= settings.bag_size:
        return None
    return Choice({"free_anchor.bag_size": size}, "A larger bag would hold anchors that overlap little.")
