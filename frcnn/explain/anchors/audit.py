"""Measuring how well a set of anchors matches a dataset's boxes. No images and no model are needed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.anchors.recall import AnchorRecall, BoxSet, best_anchors
from frcnn.config.anchors import Anchors
from frcnn.config.stages import AnchorTarget
from frcnn.explain.groups import named_groups, standard_groups
from frcnn.models.build_stages import build_iou_anchor_target_layer
from frcnn.structures.padded import PaddedInstances

MATCHED_IMAGES, MATCHED_OBJECTS = 50, 3000  # the anchor target layer runs on a sample of about this size


def audit_anchors(
    objects: BoxSet, anchors: Anchors, matching: AnchorTarget, classes: Sequence[str], seed: int
) -> dict[str, Any]:
    """Return the anchors' recall and matches, overall and by group, in the form of `frcnn anchors --json`.

    Recall is measured on every object. The matches come from the anchor target layer, on a sample of images.
    """
    best_ious, strides = best_anchors(objects, anchors)
    positives, by_fallback = _run_matcher(objects, anchors, matching, seed)

    def figures(members: np.ndarray) -> dict[str, Any]:
        tried = members[positives[members] >= 0]
        matched = {"positives": positives, "fallback_only": by_fallback, "unmatched": positives == 0}
        return {
            "boxes": len(members),
            **AnchorRecall.of(best_ious[members])._asdict(),
            **{key: float(values[tried].mean()) if len(tried) else None for key, values in matched.items()},
        }

    groups = standard_groups(objects.shapes, objects.labels, classes)
    groups["level"] = named_groups(
        np.searchsorted(anchors.strides, strides), [f"stride {s}" for s in anchors.strides]
    )
    width, height = Counter(map(tuple, objects.image_sizes.tolist())).most_common(1)[0][0]
    return {
        **figures(np.arange(len(best_ious))),
        "strides": anchors.strides,
        "shapes": anchors.level_shapes(),
        "count": len(grid_for_image(anchors, height, width).boxes),
        "count_at": [width, height],
        "matched_boxes": int((positives >= 0).sum()),
        **{
            f"by_{key}": {name: figures(members) for name, members in group.items()}
            for key, group in groups.items()
        },
    }


def _run_matcher(
    objects: BoxSet, anchors: Anchors, config: AnchorTarget, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each object's number of positive anchors, and whether it was matched only by the fallback.

    The fallback gives an object its best anchor if none reaches the IoU threshold. The number is -1 for an
    object outside the sample.
    """
    positives, by_fallback = np.full(len(objects.boxes), -1), np.zeros(len(objects.boxes), bool)
    layer = build_iou_anchor_target_layer(config)
    for image in np.random.default_rng(seed).permutation(np.unique(objects.images))[:MATCHED_IMAGES]:
        own = np.flatnonzero(objects.images == image)
        width, height = objects.image_sizes[own[0]].tolist()
        boxes, labels = (
            torch.from_numpy(objects.boxes[own][None]).float(),
            torch.from_numpy(objects.labels[own][None]),
        )
        gt = PaddedInstances.ground_truth(boxes, labels)
        found = layer.label(grid_for_image(anchors, height, width), gt, torch.tensor([[height, width]]))
        positives[own] = found.match.object_index[found.match.positive].bincount(minlength=len(own)).numpy()
        by_fallback[own] = (positives[own] > 0) & ~found.gt_matched["matched_without_the_fallback"][0].numpy()
        if (positives >= 0).sum() >= MATCHED_OBJECTS:
            break
    return positives, by_fallback
