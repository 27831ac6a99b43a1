"""For a few objects, the anchors that IoU would choose and those that the model has learnt to prefer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import Record
from frcnn.inference.engine import Engine, inference_batches
from frcnn.models.build import free_anchor_matching
from frcnn.models.free_anchor import FreeAnchorMatching
from frcnn.models.matching import Dense
from frcnn.stages.anchor_bags import fill_bags
from frcnn.structures.padded import PaddedInstances
from frcnn.utils.progress import silent

OBJECTS, SHOWN = 8, 3


class RankedAnchors(NamedTuple):
    """A few anchors of one object's bag, best first."""

    boxes: np.ndarray  # [SHOWN, 4] in the image's own pixels
    iou: float  # of the first, with the object
    likelihood: float  # of the first: its score, discounted by its box's error


class Preference(NamedTuple):
    record: Record
    position: int  # among the record's objects
    by_iou: RankedAnchors
    learnt: RankedAnchors


def anchor_preferences(engine: Engine, records: Sequence[Record]) -> list[Preference]:
    """The most slender object of a few images: that is where the two differ most."""
    samples = [
        sample
        for sample in inference_samples(records, engine.config.input)
        if _slenderness(sample, engine).any()
    ]
    preferences = []
    for spec, batch in inference_batches(engine, samples[:: -(-len(samples) // OBJECTS) or 1], silent):
        with torch.no_grad(), engine.runtime.inference():
            grid, logits, deltas, _ = engine.model.at_anchors(
                *engine.model.features(batch.images, batch.sizes)
            )
        for i, sample in enumerate(spec.samples):
            position = int(_slenderness(sample, engine).argmax())
            dense = Dense(grid, logits[i, None], deltas[i, None])
            preferences.append(_preference(sample, position, dense, free_anchor_matching(engine.config)))
    return preferences


def _slenderness(sample: TransformedSample, engine: Engine) -> np.ndarray:
    """The longer side over the shorter, or 0 for an object that is not for this sample or model to find."""
    record, corners = sample.record, sample.record.clipped_boxes()
    sides = (corners[:, 2:] - corners[:, :2]).clip(min=1e-6)
    own = (
        record.learnt(False)
        & (record.objects.labels < engine.model.num_classes)
        & centred_in(corners, sample.core)
    )
    return sides.max(axis=1) / sides.min(axis=1) * own


def _preference(
    sample: TransformedSample, position: int, dense: Dense, matching: FreeAnchorMatching
) -> Preference:
    record, device = sample.record, dense.logits.device
    box = torch.tensor(
        sample.crop.move_boxes(record.clipped_boxes()[None, None, position]), device=device
    ).float()
    label = torch.tensor([[min(record.objects.labels[position], dense.logits.shape[-1] - 1)]], device=device)
    gt = PaddedInstances.ground_truth(box, label)
    usable = dense.grid.over_image(torch.tensor([sample.size], device=device))
    bags = fill_bags(
        dense.grid.boxes, usable, gt, matching.bag_layer.bag_size, matching.bag_layer.box_weights
    )
    ious, log_odds = bags.ious[0, 0], matching.member_log_odds(dense, bags)[0, 0]

    def best_by(merit: Tensor) -> RankedAnchors:
        members = merit.argsort(descending=True, stable=True)[:SHOWN]
        anchors = sample.crop.inverse().move_boxes(
            dense.grid.boxes[bags.indices[0, 0, members]].cpu().numpy()
        )
        anchors = anchors.clip(sample.window[:2] * 2, sample.window[2:] * 2)
        return RankedAnchors(anchors, float(ious[members[0]]), float(log_odds[members[0]].sigmoid()))

    return Preference(record, position, best_by(ious), best_by(log_odds))
