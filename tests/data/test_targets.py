"""Mask and rotated targets, and turns, checked against the pixels of the batch itself."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from frcnn.data.dataset import load_for_training
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.data.loader.batches import make_batch
from frcnn.data.loader.targets import coverage, sample_targets
from frcnn.data.loader.transforms import TransformedSample
from frcnn.structures.masks import mask_from_pixels, paste, rasterise
from frcnn.structures.shapes import Corners, Polygons, shape_column
from tests.drawn_shapes import box_of, filled, rectangle, write_mask_dataset, write_rotated_dataset
from tests.helpers import record, settings, tiny_config

CROPS = ["augment.vertical_flip=0.5", "augment.scale_jitter=[0.8,1.8]", "augment.quarter_turns=1"]
AUGMENTATIONS = [
    CROPS,
    [*CROPS, "augment.mosaic=1"],
    [*CROPS, "augment.rotation=180", "augment.mosaic=0.5"],
    [*CROPS, "augment.rotation=30", "input.tile=48", "input.tile_zoom=2"],
]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    def read(task, write):
        config = settings(f"data.root={write(tmp_path_factory.mktemp(task))}", f"task={task}")
        return load_for_training(config).splits["train"].records

    return {"masks": read("masks", write_mask_dataset), "rotated": read("rotated", write_rotated_dataset)}


def images_of(records, *overrides):
    """Yield for each training image the pixels of its objects, its ignored pixels, and its targets."""
    for spec in training_batches(records, tiny_config("input.short_side=128", *overrides), range(6)):
        batch = make_batch(spec, False)
        for image, regions, gt in zip(
            batch.images, batch.gt.ignore_boxes, batch.gt.replace(ignore_boxes=None).unstack(), strict=True
        ):
            ignored = np.zeros(image.shape[:2], bool)
            for x1, y1, x2, y2 in regions.round().long().tolist():
                ignored[y1:y2, x1:x2] = True
            yield (image.amax(-1) > 130).numpy(), ignored, gt


def shrunk(pixels, by=1):
    return cv2.erode(pixels.astype(np.uint8), np.ones((2 * by + 1,) * 2, np.uint8), borderValue=0) > 0


@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_mask_targets_lie_on_their_objects(records, augment):
    shared = either = 0
    for bright, ignored, gt in images_of(records["masks"], "task=masks", *augment):
        assert gt.has_mask.all() and gt.box_masks.dtype == np.uint8
        pasted = np.zeros_like(bright)
        for mask, box in zip(gt.box_masks, gt.boxes, strict=True):
            pasted |= rasterise(paste(mask / 255, box, bright.shape), (0, 0, *bright.shape[::-1]))
        assert not shrunk((pasted != bright) & ~ignored).any()
        shared, either = shared + (pasted & bright).sum(), either + (pasted | (bright & ~ignored)).sum()
    assert shared / either > 0.96


@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_rotated_targets_are_rectangles_around_their_objects(records, augment):
    shares = []
    for bright, ignored, gt in images_of(records["rotated"], "task=rotated", *augment):
        covered = ignored.copy()
        for corners in gt.corners:
            along, across = corners[1] - corners[0], corners[3] - corners[0]
            np.testing.assert_allclose(corners[2], corners[0] + along + across, atol=1e-3)
            assert abs(along @ across) < 0.01 < cv2.contourArea(corners, oriented=True)
            inside = filled(corners, bright.shape)
            covered |= inside
            shares.append(bright[inside].mean())
        assert not shrunk(bright & ~covered).any()
    assert np.median(shares) > 0.9


def test_under_free_rotation_a_box_comes_from_the_drawn_shape(records):
    for bright, _, gt in images_of(records["masks"], "augment.rotation=180"):
        assert gt.box_masks is None
        for x1, y1, x2, y2 in gt.boxes.round().astype(int):
            np.testing.assert_allclose(box_of(bright[y1:y2, x1:x2]), (0, 0, x2 - x1, y2 - y1), atol=3)


def drawn(shapes, boxes):
    given = record(boxes)
    return replace(given, objects=given.objects.replace(shapes=shape_column(shapes)))


def test_a_box_without_a_shape_becomes_the_bounds_of_the_rotated_box():
    sample = TransformedSample(record([[40, 45, 60, 55]]), (0, 0, 100, 100), (100, 100), degrees=30)
    expected = box_of(rectangle((50, 50), (20, 10), 30))
    np.testing.assert_allclose(sample_targets(sample, False, "boxes").boxes, [expected], atol=1e-4)


def test_a_cropped_rotated_box_keeps_its_angle():
    diamond = np.array([[40.0, 10], [70, 40], [60, 50], [30, 20]])
    given = drawn([Corners(diamond)], [box_of(diamond)])
    targets = sample_targets(TransformedSample(given, (0, 0, 50, 100), (100, 50)), False, "rotated")
    np.testing.assert_allclose(targets.corners, [[[40, 10], [60, 30], [50, 40], [30, 20]]], atol=1e-6)
    assert targets.boxes.tolist() == [[30, 10, 50, 40]]
    sliver = sample_targets(TransformedSample(given, (0, 0, 40, 100), (100, 40)), False, "rotated")
    assert (len(sliver), len(sliver.ignore_boxes)) == (0, 1)


def test_a_rotated_box_that_reaches_past_its_image_stays_whole():
    corners = rectangle((5, 50), (40, 10), 20)
    sample = TransformedSample(drawn([Corners(corners)], [box_of(corners)]), (0, 0, 100, 100), (100, 100))
    np.testing.assert_allclose(sample_targets(sample, False, "rotated").corners, [corners])


def test_an_object_with_only_a_box_has_no_mask_target():
    given = drawn([None, mask_from_pixels(np.ones((10, 5)), 20, 20)], [[0, 0, 9, 9], [20, 20, 30, 30]])
    targets = sample_targets(TransformedSample(given, (0, 0, 100, 100), (50, 50)), False, "masks")
    assert targets.has_mask.tolist() == [False, True]
    assert (targets.box_masks[1] == [255] * 28 + [0] * 28).all()


@pytest.mark.parametrize("side", [9, 300])
def test_coverage_has_no_shift(side):
    triangle = Polygons((np.array([[0, 0], [side, side], [0, side]]) + 7.25,))
    shares = coverage(triangle, [7.25, 7.25, 7.25 + side, 7.25 + side]) / 255
    centre = (np.indices(shares.shape) + 0.5).reshape(2, -1) @ shares.ravel() / shares.sum()
    np.testing.assert_allclose(centre / 56 * side, (2 * side / 3, side / 3), atol=0.25)


def test_quarter_turns_are_exact_equally_likely_and_add_no_padding(records):
    config = tiny_config("augment.flip=0", "augment.quarter_turns=1")
    for spec in training_batches(records["rotated"], config, range(4)):
        for image, sample in zip(make_batch(spec, False).images, spec.samples, strict=True):
            plain = make_batch(spec._replace(samples=[sample._replace(turns=0)], canvas=sample.size), False)
            assert torch.equal(
                image[: sample.extent[0], : sample.extent[1]], plain.images[0].rot90(-sample.turns)
            )
    specs = list(training_batches([record([], size=(64, 96))] * 400, config, range(200)))
    seen = [sample.turns for spec in specs for sample in spec.samples]
    assert np.bincount(seen).min() > 75
    assert sum(spec.canvas == (96, 96) for spec in specs) <= 1
