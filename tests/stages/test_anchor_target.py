import numpy as np
import pytest
import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.config.anchors import Anchors
from frcnn.config.stages import AnchorTarget
from frcnn.models.build_stages import build_iou_anchor_target_layer
from frcnn.stages import matching
from frcnn.structures.box_coder import ANCHOR_CODER
from tests import references
from tests.helpers import ground_truth, random_boxes

SPARSE = Anchors(strides=[32], shapes=[[(16, 16)]], center_offset=0.5)  # with gaps between the anchors
DENSE = Anchors(strides=[8, 16], shapes=[[(16, 16), (8, 24)], [(32, 32), (48, 24), (24, 48)]])


def run(anchors, gt, sizes, canvas=None, **config):
    grid = grid_for_image(anchors, *(canvas or sizes[0]))
    seeds = torch.arange(len(sizes))
    return grid, build_iou_anchor_target_layer(AnchorTarget(**config))(grid, gt, torch.tensor(sizes), seeds)


@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_a_loop_over_each_image(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(matching, "CPU_PAIRS", int(rng.choice([1, 2000, 1 << 20])))
    sizes = [(64, 96), (40, 88), (64, 24)]
    objects = [random_boxes(rng, rng.choice([0, 1, 5, 30]), *size, step=rng.choice([1, 8])) for size in sizes]
    ignored = [random_boxes(rng, rng.integers(3), *size) for size in sizes]
    options = {
        "samples": int(rng.choice([16, 999])),
        "border": [None, 0, 5][seed % 3],
        "promote_best": seed % 8 > 0,
    }
    config = AnchorTarget(**options)

    grid, got = run(
        SPARSE if seed % 4 == 1 else DENSE, ground_truth(objects, ignored=ignored), sizes, **options
    )

    anchors = grid.boxes.tolist()
    for image, (height, width) in enumerate(sizes):
        margin = 1e9 if config.border is None else config.border
        usable = [
            i
            for i, ((_, y, x), box) in enumerate(zip(references.anchor_cells(grid), anchors, strict=True))
            if y < height and x < width and max(-box[0], -box[1], box[2] - width, box[3] - height) <= margin
        ]
        own = objects[image].tolist()
        positive, negative = references.labels(
            anchors, usable, own, ignored[image].tolist(), config, config.promote_best
        )
        drawn = got.indices[image][got.positive[image]].tolist()
        background = got.indices[image][got.valid[image] & ~got.positive[image]].tolist()

        assert set(drawn) <= set(positive) and set(background) <= negative
        assert len(set(drawn)) == len(drawn) == min(len(positive), config.samples // 2)
        assert len(set(background)) == len(background) == min(len(negative), config.samples - len(drawn))
        expected = [references.encode(own[positive[i]], anchors[i]) for i in drawn]
        np.testing.assert_allclose(
            ANCHOR_CODER.encode(got.gt_boxes, grid.boxes[got.indices])[image][got.positive[image]],
            np.reshape(expected, (-1, 4)),
            atol=1e-5,
        )
        assert got.gt_matched["matched_to_an_anchor"][image, : len(own)].tolist() == [
            g in positive.values() for g in range(len(own))
        ]
        assert (got.stats["positive"][image], got.stats["negative"][image]) == (len(positive), len(negative))


def test_an_object_that_overlaps_no_anchor_makes_none_positive():
    _, got = run(SPARSE, ground_truth([[[26.0, 26, 36, 36]]]), [(64, 64)])
    assert not got.positive.any()
    assert got.valid.sum() == 4


def test_a_promoted_anchor_regresses_to_the_object_that_promoted_it():
    large, small = [8.0, 8, 52, 24], [41.0, 10, 45, 14]
    # The first anchor is the best for the large object. The second overlaps it more than the small one.
    grid, got = run(SPARSE, ground_truth([[large, small]]), [(32, 64)])
    assert grid.boxes[1].tolist() != small and got.gt_boxes[0][got.indices[0] == 1].tolist() == [small]
    assert got.gt_matched["matched_to_an_anchor"].all()


def test_no_object_of_a_crowded_image_is_dropped():
    objects = [[x + 8.0, y + 8, x + 24, y + 24] for x in range(0, 640, 32) for y in range(0, 640, 32)]
    _, got = run(SPARSE, ground_truth([objects]), [(640, 640)])
    assert got.stats["objects_matched"] == got.stats["positive"] == 400


def test_anchors_in_a_crowd_are_neither_positive_nor_negative():
    _, got = run(SPARSE, ground_truth([[]], ignored=[[[0.0, 0, 64, 32]]]), [(64, 64)])
    assert sorted(got.indices[got.valid].tolist()) == [2, 3]


def test_the_padding_does_not_change_an_images_samples():
    gt = ground_truth([random_boxes(np.random.default_rng(0), 6, 48, 64)])
    tight_grid, tight = run(DENSE, gt, [(48, 64)], samples=16)
    loose_grid, loose = run(DENSE, gt, [(48, 64)], canvas=(128, 160), samples=16)
    assert torch.equal(tight_grid.boxes[tight.indices], loose_grid.boxes[loose.indices])
