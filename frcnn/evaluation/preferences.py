"""For a few objects, the anchors that IoU would choose and those that the model has learnt to prefer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from frcnn.data.records import Record
from frcnn.data.views import View, view_scale
from frcnn.evaluation.detect import inference_batches
from frcnn.models.detector import Dense, Detector
from frcnn.models.free_anchor import member_log_odds
from frcnn.progress import silent
from frcnn.runtime import Runtime
from frcnn.stages.anchor_bags import fill_bags
from frcnn.tensors import GroundTruth

OBJECTS, SHOWN = 8, 3


class Choice(NamedTuple):
    """A few anchors of one object's bag, best first."""

    boxes: np.ndarray  # [SHOWN, 4] in the image's own pixels
    iou: float  # of the first, with the object
    likelihood: float  # of the first: its score, discounted by its box's error


class Preference(NamedTuple):
    record: Record
    position: int  # among the record's objects
    by_iou: Choice
    learnt: Choice


def anchor_preferences(model: Detector, records: Sequence[Record], runtime: Runtime) -> list[Preference]:
    """The most slender object of a few images: that is where the two differ most."""
    known = [record for record in records if _candidates(record, model.classes).any()]
    preferences = []
    for plan, batch in inference_batches(model, known[:: -(-len(known) // OBJECTS) or 1], runtime, silent):
        with torch.no_grad(), runtime.autocast():
            grid, logits, offsets = model.at_anchors(*model.features(batch.images, batch.sizes))
        for i, view in enumerate(plan.views):
            preferences.append(_preference(model, view, Dense(grid, logits[i, None], offsets[i, None])))
    return preferences


def _candidates(record: Record, classes: int) -> np.ndarray:
    return record.learnt(with_difficult=False) & (record.objects.labels < classes)


def _preference(model: Detector, view: View, dense: Dense) -> Preference:
    record, config, device = view.record, model.config.free_anchor, dense.logits.device
    corners = record.clipped_boxes()
    sides = (corners[:, 2:] - corners[:, :2]).clip(min=1e-6)
    position = int((sides.max(axis=1) / sides.min(axis=1) * _candidates(record, model.classes)).argmax())

    box = torch.tensor(corners[position] * view_scale(view), dtype=torch.float32, device=device)[None, None]
    label = torch.tensor([[min(record.objects.labels[position], dense.logits.shape[-1] - 1)]], device=device)
    truth = GroundTruth(box, label, label >= 0, box[:, :0])
    usable = dense.grid.over_image(torch.tensor([view.size], device=device))
    bags = fill_bags(dense.grid.boxes, usable, truth, config.bag_size, config.box_weights)
    ious, log_odds = bags.ious[0, 0], member_log_odds(dense, bags, truth, config)[0, 0]

    def best_by(merit: torch.Tensor) -> Choice:
        members = merit.argsort(descending=True, stable=True)[:SHOWN]
        anchors = dense.grid.boxes[bags.indices[0, 0, members]].cpu().numpy() / view_scale(view)
        return Choice(anchors, float(ious[members[0]]), float(log_odds[members[0]].sigmoid()))

    return Preference(record, position, best_by(ious), best_by(log_odds))
