import math

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import make_table
from frcnn.stages.detection import DetectionLayer
from frcnn.structures import rotated
from frcnn.structures.padded import PaddedInstances
from frcnn.structures.rotated_coder import RotatedCoder, from_corners, to_corners

CODER = RotatedCoder((10, 10, 5, 5))


def random_boxes(count, smallest=4.0, spread=30.0):
    """Boxes as `x1, y1, x2, y2, angle`. A fifth of them are squares, and a fifth have a right angle."""
    centres, sizes = 100 + spread * torch.rand(count, 2), smallest + 30 * torch.rand(count, 2) ** 2
    angles = 14 * torch.rand(count, 1) - 7
    sizes[::5, 1], angles[1::5] = sizes[::5, 0], (angles[1::5] / (math.pi / 2)).round() * (math.pi / 2)
    return torch.cat([centres - sizes / 2, centres + sizes / 2, angles], 1)


def opencv_iou(a, b):
    a, b = (np.float32(each - a[0]) for each in (a, b))
    shared = cv2.intersectConvexConvex(a, b)[0]
    return shared / (cv2.contourArea(a) + cv2.contourArea(b) - shared)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("smallest", [0.05, 4])
def test_iou_is_opencvs_also_for_squares_and_slivers(dtype, smallest):
    a, b = (to_corners(random_boxes(40, smallest, 10).to(dtype)) for _ in range(2))
    expected = [[opencv_iou(one, other) for other in b] for one in a]
    assert np.mean(np.array(expected) > 0) > 0.5
    np.testing.assert_allclose(rotated.iou(a, b), expected, atol=2e-4)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-3), (torch.float64, 1e-9)])
def test_a_box_equals_itself_however_it_is_written(dtype, error):
    corners = to_corners(random_boxes(500, 0.05).to(dtype))
    for start in range(4):
        for other in (corners.roll(start, 1), corners.roll(start, 1).flip(1)):
            assert rotated.paired_iou(corners, other).min() > 1 - error
            assert rotated.paired_iou(corners, to_corners(from_corners(other))).min() > 1 - error


def test_touching_and_empty_boxes_have_no_overlap_and_a_concave_outline_is_exact():
    square = torch.tensor([[0.0, 0], [2, 0], [2, 2], [0, 2]])
    others = torch.stack(
        [square + torch.tensor([2, 0]), square + 2, square * 0, square * torch.tensor([1, 0])]
    )
    assert (
        rotated.paired_iou(square, others).tolist() == rotated.paired_iou(others, square).tolist() == [0] * 4
    )
    arrow = torch.tensor([[0.0, 0], [2, 1], [0, 2], [1, 1]])
    assert rotated.paired_iou(arrow, square) == 0.25


@pytest.mark.parametrize("width", [4, 5], ids=["upright RoIs", "rotated RoIs"])
def test_decoding_gives_back_the_encoded_box_also_for_squares(width):
    boxes, rois = random_boxes(500, 6), random_boxes(500, 6)[:, :width]
    decoded = CODER.decode(CODER.encode(boxes, rois), rois)
    assert rotated.paired_iou(to_corners(decoded), to_corners(boxes)).min() > 0.999
    unmoved = CODER.decode(torch.zeros(500, 7), rois)
    assert rotated.paired_iou(to_corners(unmoved), to_corners(rois)).min() > 0.999


@pytest.mark.parametrize("height", [8, 29.9, 30])
def test_the_deltas_have_no_jump_at_any_angle_and_depend_only_on_the_rectangle(height):
    angles, roi = torch.linspace(-4, 4, 8001)[:, None], torch.tensor([-3.0, -9, 31, 22])
    boxes = torch.cat([torch.tensor([0, 0, 30, height]).expand(len(angles), 4), angles], 1)
    deltas = CODER.encode(boxes, roi)
    assert deltas.diff(dim=0).abs().max() < 0.02 and deltas.std(0).max() > 0.5
    rewritten = from_corners(to_corners(boxes).roll(1, 1))
    torch.testing.assert_close(CODER.encode(rewritten, roi), deltas, atol=1e-3, rtol=0)


def test_rotated_roi_align_samples_on_the_turned_grid():
    maps, rois = torch.randn(2, 3, 60, 64), random_boxes(20).view(2, 10, 5)
    got = roi_align(make_table({4: maps}), rois, [4], bins=3, samples=2, aligned=True)
    first, second, _, last = to_corners(rois)[:, :, None, None].unbind(-2)
    steps = (torch.arange(6) + 0.5) / 6
    points = first + steps[:, None] * (second - first) + steps[:, None, None] * (last - first)
    sampled = F.grid_sample(maps, points.flatten(1, 2) / torch.tensor([128, 120]) - 1, align_corners=False)
    expected = F.avg_pool2d(sampled, 2).unflatten(2, (10, 3)).permute(0, 2, 3, 4, 1)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_rotated_nms_equals_the_plain_loop(seed):
    torch.manual_seed(seed)
    corners = to_corners(random_boxes(160, 8)).view(2, 80, 4, 2)
    scores, labels = torch.rand(2, 80), torch.randint(2, (2, 80))
    candidates = PaddedInstances(
        boxes=rotated.bounds(corners), corners=corners, scores=scores, labels=labels, valid=scores > 0
    )
    found = DetectionLayer(nms_iou=0.3)(candidates, torch.full((2, 2), 300)).detections.unstack()
    for own, score, label, got in zip(corners, scores, labels, found, strict=True):
        kept = []
        for i in score.argsort(descending=True).tolist():
            if score[i] > 0.05 and all(
                label[i] != label[j] or opencv_iou(own[i], own[j]) <= 0.3 for j in kept
            ):
                kept.append(i)
        assert 10 < len(kept) < 70
        np.testing.assert_array_equal(got.corners, own[kept])


def test_crossing_boxes_with_the_same_bounds_both_keep_their_scores():
    corners = to_corners(torch.tensor([[[20, 48, 80, 52, 0.7], [20, 48, 80, 52, -0.7]]]))
    candidates = PaddedInstances.ground_truth(rotated.bounds(corners), torch.zeros(1, 2).long())
    candidates = candidates.replace(corners=corners, scores=torch.tensor([[0.9, 0.8]]))
    found = DetectionLayer(soft_nms_sigma=0.5)(candidates, torch.full((1, 2), 100)).detections
    assert found.scores[0].tolist() == pytest.approx([0.9, 0.8], abs=0.01)
