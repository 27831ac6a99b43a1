import json

import numpy as np
import pytest
import torch

import frcnn
from frcnn.cli.main import main
from frcnn.data.loader.batch_sampler import BatchSpec, steps_per_epoch, training_batches
from frcnn.data.loader.targets import sample_objects
from frcnn.data.loader.tiles import centred_in, tiles
from frcnn.data.loader.transforms import inference_samples
from frcnn.evaluation.results import overlaps
from frcnn.inference.engine import to_results
from frcnn.inference.settings import default_tiling
from frcnn.inference.tile_merging import merge_tiles
from frcnn.structures import rotated
from frcnn.structures.geometry import point_bounds
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_area, mask_bounds, mask_from_pixels, rasterise
from frcnn.structures.outlines import smallest_rectangle
from frcnn.structures.padded import PaddedInstances
from frcnn.structures.shapes import shape_column
from frcnn.training.loop import train
from frcnn.weights.file import load_model, read_weights, save_weights
from tests.drawn_shapes import filled, rectangle
from tests.helpers import ROOT, paint, record, scenes, settings, tiny_config, write_voc

TILED = settings("input.tile=100").input


def mosaic(seed):
    """Wide scenes, four by four."""
    wide = [objects for size, objects in scenes(24, seed).values() if size == (64, 96)]
    shifts = [(96 * (i % 4), 64 * (i // 4)) * 2 for i in range(16)]
    moved = [
        (name, tuple(np.add(box, by))) for own, by in zip(wide, shifts, strict=True) for name, box in own
    ]
    return (256, 384), moved


@pytest.mark.parametrize("size", [(30, 100), (101, 175), (176, 999)])
def test_tiles_cover_the_image_and_each_point_is_in_one_core(size):
    made = tiles(*size, TILED)
    points = np.tile(np.indices(size[::-1]).reshape(2, -1).T + 0.5, 2)
    owned = [centred_in(points, core) for _, core in made]
    assert (np.sum(owned, axis=0) == 1).all()
    assert all(centred_in(points[own], window).all() for own, (window, _) in zip(owned, made, strict=True))
    assert (np.diff(sorted({window[0] for window, _ in made})) <= 75).all()


@pytest.mark.parametrize("seed", range(10))
def test_what_each_tile_sees_of_the_objects_merges_into_the_objects(seed):
    """One object in each cell of a grid, from small ones to some that are three tiles long."""
    rng = np.random.default_rng(seed)
    cells = np.array([(x, y) for x in range(0, 640, 320) for y in range(0, 480, 60)])
    sides = rng.uniform(5, [300, 55], (len(cells), 2)) * rng.choice([0.2, 1], (len(cells), 1))
    corners = cells + rng.random(sides.shape) * ([320, 60] - sides)
    objects = np.hstack([corners, corners + sides])[:, [1, 0, 3, 2] if seed % 2 else slice(None)]
    samples, results = inference_samples([record([], size=(640, 640))], TILED), []
    for sample in samples:
        seen = objects.clip(sample.window[:2] * 2, sample.window[2:] * 2)
        seen = seen[(seen[:, 2:] > seen[:, :2]).all(axis=1)]
        results.append(Instances(boxes=seen, scores=rng.random(len(seen)), labels=np.zeros(len(seen), int)))
    merged = merge_tiles(samples, results, TILED)
    np.testing.assert_allclose(
        sorted(merged.boxes.round(6).tolist()), sorted(objects.round(6).tolist()), atol=1e-5
    )


def test_a_seam_joins_neither_two_classes_nor_two_objects_of_one_tile():
    samples = inference_samples([record([], size=(100, 175))], TILED)
    seen = Instances(
        boxes=np.array([[80.0, 0, 95, 20], [80, 0, 95, 20], [80, 3, 95, 23]]),
        scores=np.ones(3),
        labels=np.array([0, 1, 1]),
    )
    assert sorted(merge_tiles(samples, [seen, seen], TILED).labels) == [0, 1, 1]


def test_training_crops_are_tiles_at_native_resolution_and_find_a_lone_object():
    config, records = tiny_config("input.tile=100"), [record([[900, 40, 920, 70]], size=(1000, 1000))]
    assert steps_per_epoch(records, config) == (13 * 13 + 1) // 2
    samples = [sample for spec in training_batches(records, config, range(50)) for sample in spec.samples]
    assert {sample.size for sample in samples} == {(100, 100)}
    sides = [
        (box[2:] - box[:2]).tolist() for sample in samples for box in sample_objects(sample, False).boxes
    ]
    assert 35 < sides.count([20, 30]) < 65


def test_tiles_find_what_the_resized_image_loses_and_the_limit_is_for_each_tile(trained, tmp_path):
    write_voc(tmp_path / "big", tmp_path / "big", {"big": mosaic(5)})

    def run(command, *overrides):
        words = [command, trained.path, f"data.root={tmp_path / 'big'}", "data.val=all", *overrides]
        out = tmp_path / f"{command}{len(overrides)}"
        assert main([*map(str, words), "--out", str(out), "--json", str(out / "m")]) == 0
        return json.loads((out / "m").read_text())

    tiling = ["input.tile=96", "input.tile_overlap=0.4", "detection.max_detections=10"]
    tiled = run("eval", *tiling)
    assert run("eval")["ap50"] < 0.2 and tiled["ap50"] > 0.7
    assert run("explain", *tiling)["funnel"]["neighbour"] == tiled["true_positives"] > 25


def test_a_tiled_run_learns_and_fits_anchors_at_native_size(tmp_path):
    write_voc(tmp_path / "data", tmp_path / "data", {f"m{seed}": mosaic(seed) for seed in range(3)})
    recipe = ["input.tile=96", "anchors=auto", "train.steps=150", "train.optimizer=adamw", "train.lr=0.003"]
    data = [f"data.root={tmp_path / 'data'}", "eval.every=0"]
    run = train(tiny_config(*data, *recipe), tmp_path / "run")
    assert json.loads(run.metrics.read_text())["ap50"] > 0.6
    assert (
        main(["anchors", str(run.config), "--out", str(tmp_path / "a"), "--json", str(tmp_path / "j")]) == 0
    )
    assert json.loads((tmp_path / "j").read_text())["current"]["reach70"] > 0.8


def test_a_faint_twin_neither_takes_a_sure_ones_place_nor_stretches_it():
    samples = inference_samples([record([], size=(100, 175))], TILED)
    left = Instances(
        boxes=np.array([[20.0, 0, 100, 20], [78, 50, 93, 70]]),
        scores=np.array([0.9, 0.9]),
        labels=np.zeros(2, int),
    )
    boxes = np.array([[75.0, 0, 110, 20], [75, 0, 160, 21], [78, 50, 102, 70]])
    right = Instances(boxes=boxes, scores=np.array([0.06, 0.95, 0.06]), labels=np.zeros(3, int))
    merged = merge_tiles(samples, [left, right], TILED)
    assert merged.boxes.tolist() == [[20, 0, 160, 21], [78, 50, 93, 70], [75, 0, 110, 20]]


def test_limits_grow_with_a_tile_larger_than_the_training_size_unless_they_are_given(trained):
    config = frcnn.load(trained.path, "input.tile=128", "proposal.post_nms_test=7").config
    assert (config.proposal.pre_nms_test, config.proposal.post_nms_test) == (4 * 100, 7)
    assert frcnn.load(trained.path, "input.tile=48").config.detection.max_detections == 100


def test_a_faint_piece_gives_only_the_side_that_no_other_saw():
    samples = inference_samples([record([], size=(100, 175))], TILED)
    left = Instances(boxes=np.array([[20.0, 30, 100, 70]]), scores=np.array([0.9]), labels=np.zeros(1, int))
    right = Instances(boxes=np.array([[75.0, 15, 160, 85]]), scores=np.array([0.2]), labels=np.zeros(1, int))
    assert merge_tiles(samples, [left, right], TILED).boxes.tolist() == [[20, 30, 160, 70]]


def seen_by_tiles(shapes, size, task, seed):
    """Each tile detects the part that it sees of each shape, which is a bool array of the whole image."""
    samples, results = inference_samples([record([], size=size)], TILED), []
    for sample in samples:
        x1, y1, x2, y2 = sample.window
        masks = [mask_from_pixels(part, x1, y1) for each in shapes if (part := each[y1:y2, x1:x2]).any()]
        found = Instances(
            boxes=np.array([mask_bounds(each) for each in masks]).reshape(-1, 4),
            scores=np.random.default_rng([seed, x1, y1]).uniform(0.1, 1, len(masks)),
            labels=np.zeros(len(masks), int),
        )
        corners = np.array([smallest_rectangle(each) for each in masks]).reshape(-1, 4, 2)
        results.append(
            found.replace(corners=corners) if task == "rotated" else found.replace(shapes=shape_column(masks))
        )
    return merge_tiles(samples, results, TILED)


@pytest.mark.parametrize("seed", range(3))
def test_the_pieces_of_masks_merge_into_exactly_the_masks(seed):
    """A ring around a seam's crossing, a diagonal bar that is three tiles long, and a bar close beside it."""
    size, (y, x) = (250, 250), np.indices((250, 250))
    ring = abs(np.hypot(x - 160, y - 80) - 26) < 8
    shapes = [ring, *(filled(rectangle((115 - by, 135), (220, 9), 40), size) for by in (0, 22))]
    merged = seen_by_tiles(shapes, size, "masks", seed)
    found = sorted(rasterise(each, (0, 0, 250, 250)).tobytes() for each in merged.shapes)
    assert found == sorted(each.tobytes() for each in shapes)


@pytest.mark.parametrize("seed", range(3))
def test_the_pieces_of_rotated_boxes_merge_and_close_neighbours_stay_apart(seed):
    size = (250, 250)
    drawn = [rectangle((115 - by, 135), (220, 14), 40) for by in (0, 30)]
    drawn += [rectangle((x, 35), (60, 4), 45) for x in (153, 163, 173)]  # their upright boxes overlap by 0.6
    merged = seen_by_tiles([filled(each, size) for each in drawn], size, "rotated", seed)
    ious = rotated.iou(torch.tensor(np.array(drawn)), torch.tensor(merged.corners))
    assert len(merged) == 5 and ious.amax(1).min() > 0.7
    np.testing.assert_allclose(merged.boxes, point_bounds(merged.corners).clip(0, 250))


@pytest.mark.parametrize("size", [(33, 77), (200, 131)])
def test_a_mask_comes_back_in_the_images_own_pixels_with_no_shift(size):
    (sample,) = inference_samples([record([], size=size)], settings("input.short_side=50").input)
    pattern = np.random.default_rng(0).random((28, 28)) < 0.5
    box = sample.crop.move_boxes(np.array([[40.0, 3, 68, 31]]))
    found = Instances(boxes=box, labels=np.zeros(1, int), scores=np.ones(1), box_masks=pattern[None] * 1.0)
    ((_, result),) = to_results(BatchSpec([sample], (64, 128)), PaddedInstances.stack([found]))
    assert result.box_masks is None and mask_area(result.shapes[0], size) == pattern.sum()
    assert (rasterise(result.shapes[0], (40, 3, 68, 31)) == pattern).all()


def test_tiles_show_objects_at_the_size_that_training_did(trained, tmp_path):
    """The weights stand for a run whose images were four times as large, and were shrunk."""
    info, tensors = read_weights(trained.weights)
    assert info.training_scale == 1
    weights = tmp_path / "model.safetensors"
    save_weights(weights, load_model(tensors, info.config, 3), info._replace(training_scale=0.25))
    size, objects = mosaic(5)
    image, boxes = (
        paint(size, objects).crop((0, 0, 192, 128)).resize((768, 512)),
        4.0 * np.array([box for _, box in objects]),
    )

    def found(*overrides):
        prediction = frcnn.load(weights, "input.tile=384", *overrides)(image)
        return (overlaps(boxes, prediction[prediction.scores > 0.5].boxes) > 0.5).any(axis=1).sum()

    assert found() >= 7 and found("input.tile_zoom=1") <= 2


@pytest.mark.parametrize(
    ("scale", "overrides", "expected"),
    [
        (0.25, "input.tile=200", {"input.tile_zoom": 0.25}),
        (0.25, "input={tile: 200}", {"input.tile_zoom": 0.25}),
        (0.1, "input.tile=200", {"input.tile": 640, "input.tile_zoom": 0.1}),
        (20, "input.tile=32", {"input.tile_zoom": 8}),
        (0.25, "input.tile=200;input.tile_zoom=1", {}),
        (0.25, "input.short_side=200", {}),
    ],
)
def test_the_default_tiling(scale, overrides, expected, trained):
    info = read_weights(trained.weights)[0]._replace(training_scale=scale)
    assert default_tiling(info, overrides.split(";")) == expected
    assert default_tiling(info._replace(config=tiny_config("input.tile=64")), overrides.split(";")) == {}


def test_old_weights_get_the_scale_from_their_images_or_a_warning(trained, caplog):
    info = read_weights(trained.weights)[0]
    data = [f"data.root={info.config.data.root}", "data.train=VOC2007/trainval", "data.val=VOC2007/test"]
    old = info._replace(training_scale=None, config=tiny_config(*data, "input.short_side=32"))
    assert default_tiling(old, ["input.tile=100"]) == {"input.tile_zoom": 0.5}
    far_from_its_data = frcnn.load(ROOT / "tests/fixtures/format1/run", "input.tile=100")
    assert far_from_its_data.config.input.tile_zoom == 1 and "set input.tile_zoom" in caplog.text
