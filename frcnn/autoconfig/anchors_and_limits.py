"""Fitting a config to its data: the anchors, FreeAnchor's bags, and limits that lose no object."""

import math
from collections.abc import Iterable, Sequence

import torch

from frcnn.anchors.fit import fit_anchors, size_advice
from frcnn.anchors.grid import grid_for_image
from frcnn.anchors.recall import anchor_recall
from frcnn.config import Config, override_config
from frcnn.config.input import Input
from frcnn.data.loader.box_sets import training_box_set
from frcnn.data.loader.tiles import tiles
from frcnn.data.records import Record
from frcnn.stages.anchor_bags import fill_bags
from frcnn.structures.padded import PaddedInstances

POOR_RECALL = 0.8
BAG_IOU, BAGS_SAMPLED = 0.4, 400  # a bag ends where the median object's anchors fall below this IoU
CLASSIC_PRE_NMS = 12000  # NMS is quadratic, so a limit passes this only for want of room


def with_anchors_for(config: Config, records: Sequence[Record]) -> tuple[Config, str]:
    """The config with `anchors: auto` resolved, and what the user should know of the anchors."""
    objects = training_box_set(records, config)
    notes = []
    if config.anchors.auto:
        anchors, before, after, changed = fit_anchors(objects, config)
        config = config.model_copy(update={"anchors": anchors})
        shapes = sum(map(len, anchors.level_shapes()))
        notes.append(
            f"Fitted {shapes} anchor shapes on strides {list(anchors.strides)}. Anchor recall is "
            f"{after.reach50:.0%} at IoU 0.5 and {after.reach70:.0%} at 0.7, against "
            f"{before.reach50:.0%} and {before.reach70:.0%} before."
            if changed
            else f"Kept the anchors, as a fit is no better. Anchor recall is {before.reach50:.0%} at IoU 0.5."
        )
    elif (recall := anchor_recall(objects, config.anchors).reach50) < POOR_RECALL:
        notes.append(
            f"Anchor recall is only {recall:.0%} at IoU 0.5. Add anchors=auto to fit "
            "the anchors, or see why with `frcnn anchors`."
        )
    if tile := config.input.tile:
        boxes = [record.training_objects(config.data.difficult == "train").boxes for record in records]
        if larger := sum(int((each[:, 2:] - each[:, :2] > tile).any(axis=1).sum()) for each in boxes):
            notes.append(f"{larger} objects are longer than a tile, and never seen whole. Raise input.tile.")
    return config, " ".join([*notes, size_advice(objects, config.input) or ""]).strip()


def with_bags_for(config: Config, records: Sequence[Record]) -> tuple[Config, str]:
    """Small objects have few anchors near them, and a bag of the usual size would hold mostly poor ones."""
    settings = config.free_anchor
    if not config.matches_freely or "bag_size" in settings.model_fields_set:
        return config, ""
    objects = training_box_set(records, config)
    sample = objects.subset(slice(None, None, math.ceil(len(objects.boxes) / BAGS_SAMPLED)))
    width, height = sample.image_sizes.max(axis=0).tolist()
    anchors, boxes = (
        grid_for_image(config.anchors, height, width).boxes,
        torch.tensor(sample.boxes[None]).float(),
    )
    labels = torch.tensor(sample.labels[None])
    gt, usable = PaddedInstances.ground_truth(boxes, labels), torch.ones(1, len(anchors)) > 0
    ious = fill_bags(anchors, usable, gt, settings.bag_size, settings.box_weights).ious[0]
    size = 5 * max(1, round(int((ious.median(dim=0).values >= BAG_IOU).sum()) / 5))
    if size >= settings.bag_size:
        return config, ""
    change = f"free_anchor.bag_size={size}"
    return override_config(
        config, [change], stated=False
    ), f"Set {change}, as few anchors fit each of these objects."


def most_objects(records: Iterable[Record], config: Input) -> int:
    """In one image, or in one tile."""
    most = 0
    for record in records:
        boxes = record.objects.boxes[~record.objects.crowd]
        for window, _ in tiles(record.height, record.width, config) if len(boxes) > most else ():
            most = max(most, int(((boxes[:, 2:] >= window[:2]) & (boxes[:, :2] <= window[2:])).all(1).sum()))
    return most


def raised_limits(config: Config, objects: int) -> dict[str, int]:
    """The limits that the config leaves to the default and that `objects` in one image would exceed."""
    # Before NMS, a clear object fills places with every shape at several cells, and crowds out faint ones.
    shapes = config.anchors.most_shapes()
    wanted = {
        "proposal.pre_nms_train": 8 * objects,
        "proposal.pre_nms_test": max(8 * objects, min(5 * shapes * objects, CLASSIC_PRE_NMS)),
        "proposal.post_nms_train": 4 * objects,
        "proposal.post_nms_test": max(4 * objects, min(8 * objects, CLASSIC_PRE_NMS // 4)),
        "detection.max_detections": 1.5 * objects,
    }
    fixed = config.model_dump(exclude_unset=True)
    if config.detection.objectness_weight:  # as in custom.yaml, whose few proposals are only a start
        fixed["proposal"] = config.stated().get("proposal", {})
    raised = {}
    for key, count in wanted.items():
        section_name, name = key.split(".")
        section, needed = getattr(config, section_name), math.ceil(count / 100) * 100
        if name not in fixed.get(section_name, ()) and needed > getattr(section, name):
            raised[key] = needed
    return raised


def with_limits_for(config: Config, records: Iterable[Record]) -> tuple[Config, str]:
    """The config with its limits raised, and a sentence on what changed or is too low, if anything."""
    objects = most_objects(records, config.input)
    changes = [f"{key}={value}" for key, value in raised_limits(config, objects).items()]
    config = override_config(config, changes, stated=False)
    notes = [f"Raised the limits: {', '.join(changes)}."] if changes else []
    if objects > config.detection.max_detections:
        notes.append(
            f"detection.max_detections is set to {config.detection.max_detections}, so some must be missed."
        )
    return config, " ".join(
        [f"One {'tile' if config.input.tile else 'image'} holds {objects} objects.", *notes]
    ) if notes else ""
