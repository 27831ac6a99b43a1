"""Comparing, for a few objects, the anchors that IoU ranks first with those that the model prefers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import Record
from frcnn.inference.engine import Engine, inference_batches
from frcnn.models.build_stages import build_free_anchor_matching
from frcnn.models.free_anchor import FreeAnchorMatching
from frcnn.models.matching import Dense
from frcnn.structures.padded import PaddedInstances
from frcnn.utils.progress import silent

OBJECTS, SHOWN = 8, 3


class RankedAnchors(NamedTuple):
    """The best few anchors of one object, chosen from those that overlap it most."""

    boxes: np.ndarray  # [SHOWN, 4] in the image's own pixels
    iou: float  # of the best anchor with the object
    likelihood: float  # the best anchor's score, reduced by the error of the box that it predicts


class Preference(NamedTuple):
    """One object's best anchors, ranked by IoU and ranked by the model."""

    record: Record
    position: int  # index into the record's objects
    by_iou: RankedAnchors
    learnt: RankedAnchors


def anchor_preferences(engine: Engine, records: Sequence[Record]) -> list[Preference]:
    """Rank the anchors of one object in each of a few images, both by IoU and by the model's preference.

    The most elongated object is used, because the two rankings differ most for such objects.
    """
    samples = [
        sample
        for sample in inference_samples(records, engine.config.input)
        if _slenderness(sample, engine).any()
    ]
    matching, preferences = build_free_anchor_matching(engine.config, engine.model.anchor_coder), []
    for spec, batch in inference_batches(engine, samples[:: -(-len(samples) // OBJECTS) or 1], silent):
        with torch.no_grad(), engine.runtime.inference():
            grid, logits, deltas, _ = engine.model.at_anchors(
                *engine.model.features(batch.images, batch.sizes)
            )
        for i, sample in enumerate(spec.samples):
            position = int(_slenderness(sample, engine).argmax())
            dense = Dense(grid, logits[i, None], deltas[i, None])
            preferences.append(_preference(sample, position, dense, matching))
    return preferences


def _slenderness(sample: TransformedSample, engine: Engine) -> np.ndarray:
    """Return each object's longer side divided by its shorter side.

    The value is 0 for an object that is ignored, is centred in another tile, or has a class that the model
    does not know.
    """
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
    bags = matching.bag_layer.fill(dense.grid.boxes, usable, gt)
    ious, log_odds = bags.ious[0, 0], matching.member_log_odds(dense, bags)[0, 0]

    def best_by(merit: Tensor) -> RankedAnchors:
        members = merit.argsort(descending=True, stable=True)[:SHOWN]
        anchors = sample.crop.inverse().move_boxes(
            dense.grid.boxes[bags.indices[0, 0, members]].cpu().numpy()
        )
        anchors = anchors.clip(sample.window[:2] * 2, sample.window[2:] * 2)
        return RankedAnchors(anchors, float(ious[members[0]]), float(log_odds[members[0]].sigmoid()))

    return Preference(record, position, best_by(ious), best_by(log_odds))
