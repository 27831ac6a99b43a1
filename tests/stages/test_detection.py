import numpy as np
import pytest
import torch

from frcnn.stages.detection import DetectionLayer
from frcnn.structures.padded import PaddedInstances
from tests import references
from tests.helpers import random_boxes


@pytest.mark.parametrize("limit", [5, 500])
def test_agrees_with_a_loop_over_each_image(limit):
    rng = np.random.default_rng(limit)
    sizes = [(60, 80), (30, 50)]
    boxes = torch.stack([random_boxes(rng, 150, 70, 90) - 4.3 for _ in sizes])
    candidates = PaddedInstances(
        boxes=boxes,
        scores=torch.rand(2, 150),
        labels=torch.randint(3, (2, 150)),
        valid=torch.rand(2, 150) < 0.9,
    )

    layer = DetectionLayer(score_threshold=0.2, nms_iou=0.41, max_detections=limit)
    got = layer(candidates, torch.tensor(sizes)).detections

    for image, size in enumerate(sizes):
        fields = (candidates.boxes, candidates.scores, candidates.labels, candidates.valid)
        rows = zip(*(tensor[image].tolist() for tensor in fields), strict=True)
        rows = [(s, references.clip(box, *size), label) for box, s, label, valid in rows if valid and s > 0.2]
        rows = [row for row in rows if references.area(row[1]) > 0]
        kept = [row for label in range(3) for row in references.nms([r for r in rows if r[2] == label], 0.41)]
        valid = got.valid[image]
        columns = (got.scores[image][valid], got.boxes[image][valid], got.labels[image][valid])
        assert list(zip(*(column.tolist() for column in columns), strict=True)) == sorted(kept)[::-1][:limit]


def test_box_voting_by_hand():
    boxes = torch.tensor(
        [[[10.0, 10, 30, 30], [12, 10, 32, 30], [11, 10, 31, 30], [16, 10, 36, 30], [9, 10, 29, 30]]]
    )
    scores, labels = torch.tensor([[0.6, 0.2, 0.5, 0.3, 0.01]]), torch.tensor([[0, 0, 1, 0, 0]])
    got = DetectionLayer(vote_iou=0.7)(
        PaddedInstances(boxes=boxes, scores=scores, labels=labels, valid=scores > 0), torch.tensor([[50, 50]])
    )
    # Another class, a box at IoU 0.54 and one below the score threshold have no vote.
    found = got.detections.boxes[got.detections.valid]
    torch.testing.assert_close(found, torch.tensor([[10.5, 10, 30.5, 30], [11, 10, 31, 30]]))


def test_soft_nms_by_hand():
    spans = [(0, 20), (5, 25), (1, 21), (40, 60), (5, 25), (45, 65)]
    boxes = torch.tensor([[[x1, 0.0, x2, 10] for x1, x2 in spans]])
    scores, labels = torch.tensor([[0.9, 0.8, 0.7, 0.6, 0.5, 0.1]]), torch.tensor([[0, 0, 0, 0, 1, 0]])
    candidates, sizes = (
        PaddedInstances(boxes=boxes, scores=scores, labels=labels, valid=scores > 0),
        torch.tensor([[70, 70]]),
    )
    layer = DetectionLayer(nms_iou=0.7, soft_nms_sigma=0.5)
    got = layer(candidates, sizes)
    # At IoU 0.6 a score keeps 49%, which takes the last below the threshold. The third is suppressed.
    assert got.detections.scores[got.detections.valid].tolist() == pytest.approx(
        [0.9, 0.6, 0.5, 0.3894], abs=1e-4
    )
    assert got.survives_nms.tolist() == [[True, True, False, True, True, False]]
    limited = DetectionLayer(nms_iou=0.7, soft_nms_sigma=0.5, max_detections=2)(candidates, sizes).detections
    assert limited.boxes[0, :, 0].tolist() == [0, 40]
