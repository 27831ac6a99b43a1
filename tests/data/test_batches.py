import multiprocessing
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from frcnn.data.dataset import load_for_training
from frcnn.data.loader.batch_sampler import (
    BatchSpec,
    augment_at,
    epoch_batches,
    group_by_canvas,
    training_batches,
)
from frcnn.data.loader.batches import _without_unused_shapes, load_batches, make_batch
from frcnn.data.loader.targets import sample_objects
from frcnn.data.loader.transforms import TransformedSample, inference_samples, input_size
from frcnn.structures.shapes import Corners, Mask, Polygons, shape_column
from frcnn.utils.errors import UserError
from tests.helpers import record, settings, tiny_config

AUGMENT = ["augment.vertical_flip=0.5", "augment.multi_scale=[1,1.5]", "augment.scale_jitter=[0.7,1.8]"]


@pytest.fixture(scope="module")
def records(devkit):
    return load_for_training(settings(f"data.root={devkit / 'VOC2007'}")).splits["train"].records


def test_the_short_side_is_met_unless_the_long_side_is_capped():
    assert input_size(375, 500, settings("input.short_side=600").input) == (600, 800)
    assert input_size(500, 100, settings().input) == (1333, 267)


@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize("tiling", [[], ["input.tile=40", "input.tile_zoom=1.5"]])
def test_boxes_stay_on_their_objects_through_every_augmentation(records, tiling, mosaic):
    for spec in training_batches(
        records, tiny_config(*AUGMENT, *tiling, f"augment.mosaic={mosaic}"), range(20)
    ):
        assert {len(sample.pieces) for sample in spec.samples} == {1 + 3 * mosaic}
        batch = make_batch(spec, False)
        for image, boxes, valid, ignored in zip(
            batch.images, batch.gt.boxes, batch.gt.valid, batch.gt.ignore_boxes, strict=True
        ):
            bright, covered = image.amax(-1) > 125, torch.zeros(image.shape[:2], dtype=torch.bool)
            for x1, y1, x2, y2 in torch.cat([boxes[valid], ignored]).round().long().tolist():
                assert bright[y1 + 1 : max(y2 - 1, 0), x1 + 1 : max(x2 - 1, 0)].all()
                covered[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = True
            assert not (bright & ~covered).any()


def with_shapes(given):
    """Return the record with each box four times: as polygons, as corners, as a mask, and with no shape."""
    shapes = []
    for x1, y1, x2, y2 in given.objects.boxes:
        points = np.array([[x1, y1], [x2, y1], [x2, y2], [x1, y2]])
        mask = Mask({"size": [given.height, given.width], "counts": [], "box": np.array([x1, y1, x2, y2])})
        shapes += [Polygons((points[:3], points[1:])), Corners(points), mask, None]
    objects = given.objects[np.arange(len(given.objects)).repeat(4)]
    return replace(
        given, objects=objects.replace(shapes=shape_column(shapes), labels=np.arange(len(shapes)) % 4)
    )


def points_of(shape):
    if isinstance(shape, Mask):
        return shape.placement.move_boxes(shape.rle["box"]).reshape(2, 2)
    return shape.points if isinstance(shape, Corners) else np.concatenate(shape.parts)


@pytest.mark.parametrize("mosaic", [0, 1])
@pytest.mark.parametrize("tiling", [[], ["input.tile=40", "input.tile_zoom=1.5"]])
def test_drawn_shapes_follow_their_boxes_through_every_augmentation(records, tiling, mosaic):
    config, checked = tiny_config(*AUGMENT, *tiling, f"augment.mosaic={mosaic}"), 0
    for spec in training_batches([with_shapes(each) for each in records], config, range(10)):
        for sample in spec.samples:
            objects = sample_objects(sample, False)
            windows = [(*each.corner[::-1], *np.add(each.corner, each.size)[::-1]) for each in sample.pieces]
            assert objects.columns().keys() == sample.record.objects.columns().keys()
            for box, label, shape in zip(objects.boxes, objects.labels, objects.shapes, strict=True):
                assert isinstance(shape, (Polygons, Corners, Mask, type(None))[label])
                if shape:  # a crop cuts the box, and leaves the shape whole
                    extent = np.concatenate([points_of(shape).min(0), points_of(shape).max(0)])
                    cut = [extent.clip(window[:2] * 2, window[2:] * 2) for window in windows]
                    assert any(np.allclose(each, box, atol=1e-3) for each in cut)
                    checked += 1
    assert checked > 30


def test_box_training_neither_moves_nor_pickles_drawn_shapes(records, monkeypatch):
    monkeypatch.delattr(Polygons, "transformed")
    (spec,) = training_batches([with_shapes(each) for each in records], tiny_config(), range(1))
    assert make_batch(spec, False).gt.valid.sum() == 16
    assert b"Polygons" in pickle.dumps(spec) and b"Polygons" not in pickle.dumps(_without_unused_shapes(spec))


def test_colour_jitter_changes_the_pixels_alone(records):
    plain, jittered = (
        make_batch(next(training_batches(records, tiny_config("augment.flip=0", jitter), range(1))), False)
        for jitter in ("augment.color_jitter=0", "augment.color_jitter=0.4")
    )
    assert not torch.equal(plain.images, jittered.images)
    assert torch.equal(plain.gt.boxes, jittered.gt.boxes)


def test_a_crop_keeps_ignores_or_drops_an_object_by_what_is_left_of_it():
    sample = TransformedSample(
        record([[0, 0, 10, 10], [48, 0, 68, 10], [70, 0, 80, 10]]), (0, 0, 50, 50), (50, 50)
    )
    objects = sample_objects(sample, False)
    boxes, ignored = objects.boxes, objects.ignore_boxes
    assert (boxes.tolist(), ignored.tolist()) == ([[0, 0, 10, 10]], [[48, 0, 50, 10]])


def test_crowds_are_ignored_regions_and_difficult_objects_as_configured():
    sample = TransformedSample(
        record([[0, 0, 9, 9]] * 3, difficult=[1], crowd=[2]), (0, 0, 100, 100), (100, 100)
    )
    for with_difficult, counts in ((False, (1, 2)), (True, (2, 1))):
        objects = sample_objects(sample, with_difficult)
        assert (len(objects), len(objects.ignore_boxes)) == counts


@pytest.mark.parametrize(("images", "batch_size"), [(40, 4), (37, 5), (3, 8)])
def test_an_epoch_has_every_image_and_at_most_one_mixed_batch(images, batch_size):
    upright = np.arange(images) % 3 == 0
    batches = epoch_batches(upright, batch_size, np.random.default_rng(0))
    assert batches.shape == (-(-images // batch_size), batch_size)
    assert set(batches.flat) == set(range(images))
    assert sum(len(set(upright[batch])) > 1 for batch in batches) <= 1


def test_a_batch_depends_on_the_seed_and_step_but_not_on_workers_or_earlier_steps(records):
    def batches(steps, *overrides):
        config = tiny_config(*AUGMENT, "augment.quarter_turns=1", "augment.rotation=20", *overrides)
        return list(load_batches(training_batches(records, config, steps), config.data, torch.device("cpu")))

    whole = batches(range(9))
    for later, expected in zip(batches(range(4, 9), "data.workers=2"), whole[4:], strict=True):
        tensors = [each._replace(gt=each.gt.tensors()) for each in (later, expected)]
        torch.testing.assert_close(*tensors, atol=0, rtol=0)
    assert not torch.equal(batches(range(1), "seed=1")[0].seeds, whole[0].seeds)
    assert len({seed for batch in whole for seed in batch.seeds.tolist()}) == 18


def test_inference_batches_give_each_image_its_own_padding(records):
    config = tiny_config().input
    for spec in group_by_canvas(inference_samples(records, config), config, 3):
        assert {group_by_canvas([sample], config, 1)[0].canvas for sample in spec.samples} == {spec.canvas}


def test_an_image_that_goes_bad_in_a_worker_is_a_short_error(tmp_path):
    spec = BatchSpec(
        [TransformedSample(record([], path=str(tmp_path / "gone.png")), (0, 0, 8, 8), (8, 8))], (8, 8)
    )
    with pytest.raises(UserError, match=r"^\S+gone\.png: cannot be read"):
        list(load_batches([spec], settings("data.workers=1").data, torch.device("cpu")))


def test_training_pads_to_a_small_set_of_shapes():
    records = [record([], size=size) for long in range(500, 900, 3) for size in ((500, long), (long, 500))]
    specs = list(training_batches(records, settings("train.batch_size=1"), range(len(records))))
    assert {max(spec.canvas) for spec in specs} == {800, 960, 1088, 1216, 1344}
    assert all(np.all(np.array(spec.samples[0].size) <= spec.canvas) for spec in specs)


def test_no_worker_outlives_an_unexpected_error():
    broken = BatchSpec([TransformedSample(record([]), (0, 0, 8, 8), (8, 8))], None)
    with pytest.raises(TypeError) as error:  # whose traceback keeps the loader alive
        list(load_batches([broken] * 9, settings("data.workers=1").data, torch.device("cpu")))
    assert "in DataLoader worker" in str(error.value)
    assert not multiprocessing.active_children()


def test_augmentation_is_weaker_in_a_short_run_and_off_at_the_end():
    full = [
        "mosaic=0.8",
        "scale_jitter=[0.25,4]",
        "color_jitter=0.4",
        "full_strength_epochs=20",
        "plain_end=0.1",
    ]
    augment = settings(*(f"augment.{word}" for word in full)).augment

    def at(progress, epochs):
        now = augment_at(augment, progress, epochs)
        return now.mosaic, now.scale_jitter, now.color_jitter, now.flip

    assert at(0.89, 50) == (0.8, (0.25, 4), 0.4, 0.5)
    assert at(0, 10) == (0.4, (0.5, 2), 0.2, 0.5)
    assert at(0.9, 50) == (0, (1, 1), 0, 0.5)
