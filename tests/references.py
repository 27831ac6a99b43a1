"""The stages as plain loops over one image, written from their definitions and sharing no code with them."""

import math

import torch
from torchvision.ops import box_iou


def area(box):
    return (box[2] - box[0]) * (box[3] - box[1])


def shared_area(a, b):
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


def iou(a, b):
    return shared_area(a, b) / (area(a) + area(b) - shared_area(a, b))


def encode(box, reference, weights=(1, 1, 1, 1)):
    w, h = reference[2] - reference[0], reference[3] - reference[1]
    deltas = [
        (box[0] + box[2] - reference[0] - reference[2]) / 2 / w,
        (box[1] + box[3] - reference[1] - reference[3]) / 2 / h,
        math.log((box[2] - box[0]) / w),
        math.log((box[3] - box[1]) / h),
    ]
    return [offset * weight for offset, weight in zip(deltas, weights, strict=True)]


def decode(deltas, anchor):
    w, h = anchor[2] - anchor[0], anchor[3] - anchor[1]
    x, y = anchor[0] + w / 2 + deltas[0] * w, anchor[1] + h / 2 + deltas[1] * h
    w, h = w * min(math.exp(deltas[2]), 1000 / 16), h * min(math.exp(deltas[3]), 1000 / 16)
    return [x - w / 2, y - h / 2, x + w / 2, y + h / 2]


def clip(box, height, width):
    return [min(max(value, 0), limit) for value, limit in zip(box, (width, height) * 2, strict=True)]


def nms(scored_boxes, threshold):
    """`scored_boxes` is a list of `(score, box, ...)`. Python's sort keeps the order of ties."""
    kept = []
    for item in sorted(scored_boxes, key=lambda item: -item[0]):
        if all(iou(item[1], other[1]) <= threshold for other in kept):
            kept.append(item)
    return kept


def anchor_cells(grid):
    """For each anchor, its level and the top left pixel of its cell."""
    return [
        (number, row * level.stride, column * level.stride)
        for number, level in enumerate(grid.levels)
        for row in range(level.rows)
        for column in range(level.columns)
        for _ in range(level.shapes)
    ]


def proposals(logits, deltas, grid, size, pre_nms, min_size, nms_iou, post_nms):
    anchors, cells = grid.boxes.tolist(), anchor_cells(grid)
    survivors = []
    for level in range(len(grid.levels)):
        own = [i for i, (number, y, x) in enumerate(cells) if number == level and y < size[0] and x < size[1]]
        best = sorted(own, key=lambda i: -logits[i])[:pre_nms]
        found = [(logits[i], clip(decode(deltas[i], anchors[i]), *size)) for i in best]
        survivors += nms([(s, b) for s, b in found if min(b[2] - b[0], b[3] - b[1]) > min_size], nms_iou)
    return sorted(survivors, key=lambda item: -item[0])[:post_nms]


def labels(candidates, usable, objects, ignored, config, promote_best):
    """The positive candidates with their objects, and the set of negative ones."""
    ious = box_iou(torch.tensor(candidates).reshape(-1, 4), torch.tensor(objects).reshape(-1, 4)).tolist()
    best = [max((ious[i][g] for i in usable), default=0) for g in range(len(objects))]
    positive, negative = {}, set()
    for i in usable:
        row = ious[i]
        claims = [
            g for g, value in enumerate(row) if promote_best and value > 0 and value >= best[g] * 0.9999
        ]
        if claims:
            positive[i] = max(claims, key=lambda g: row[g])
        elif max(row, default=0) >= config.positive_iou:
            positive[i] = row.index(max(row))
        elif max(row, default=0) < config.negative_iou and not any(
            shared_area(candidates[i], region) > config.ignore_overlap * area(candidates[i])
            for region in ignored
        ):
            negative.add(i)
    return positive, negative
