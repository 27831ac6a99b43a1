import json

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from frcnn.anchors.clustering import centred_ious, cluster
from frcnn.anchors.fit import fit_anchors, size_advice
from frcnn.anchors.grid import grid_for_image
from frcnn.anchors.recall import BoxSet, anchor_recall, best_anchors
from frcnn.cli.main import main
from frcnn.config import load_config
from frcnn.config.input import Input
from frcnn.config.presets import presets
from frcnn.explain.anchors.audit import audit_anchors
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.weights.file import read_info
from tests.helpers import ROOT, random_boxes, settings, tiny_config, write

CUSTOM = ROOT / "configs/custom.yaml"


def box_set(*kinds, seed=0, side=1000):
    """Each kind is a count, a width and a height, and is a class of its own."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(kinds)), [count for count, _, _ in kinds])
    shapes = np.array([kind[1:] for kind in kinds])[labels] * rng.lognormal(0, 0.12, (len(labels), 2))
    corners = rng.uniform(0, side - shapes)
    sizes, images = np.full((len(labels), 2), side), np.arange(len(labels)) // 20
    return BoxSet(np.hstack([corners, corners + shapes]), sizes, labels, images)


@pytest.mark.parametrize(
    ("name", "side", "count"),
    [("paper", 600, 12996), ("ssd300", 300, 8732), ("ssd300_paper", 300, 8732), ("yolov3", 416, 10647)],
)
def test_the_presets_give_the_published_counts(name, side, count):
    anchors = load_config(ROOT / "configs/voc_vgg16.yaml", [f"anchors={name}"]).anchors
    assert len(grid_for_image(anchors, side, side).boxes) == count


def test_the_presets_sizes():
    def squares(name):
        return [round(w) for shapes in presets()[name].level_shapes() for w, h in shapes if w == h]

    assert squares("ssd300")[::2] == [30, 60, 111, 162, 213, 264]
    assert squares("ssd300")[-1] == round((264 * 315) ** 0.5)
    assert squares("ssd300_paper")[::2] == [60, 102, 144, 186, 228, 270]
    assert squares("retinanet")[:4] == [32, 40, 51, 64]
    with pytest.raises(UserError, match="Did you mean 'yolov3'"):
        settings("anchors=yolo3")


@pytest.mark.parametrize("name", presets())
def test_the_closed_form_reach_is_the_best_over_the_whole_grid(name):
    boxes, anchors = random_boxes(np.random.default_rng(0), 200, 150, 210).double(), presets()[name]
    boxes[:100, 2:] = torch.minimum(boxes[:100, 2:], boxes[:100, :2] + 20)
    objects = BoxSet(boxes.numpy(), np.tile([210, 150], (200, 1)), np.zeros(200, int), np.zeros(200, int))
    expected = box_iou(boxes, grid_for_image(anchors, 150, 210).boxes.double()).amax(1)
    np.testing.assert_allclose(best_anchors(objects, anchors)[0], expected, atol=1e-5)


def test_the_fit_reaches_slender_objects_that_it_has_not_seen_and_drops_idle_levels():
    kinds = [(500, 24, 7), (500, 60, 8)]
    fit = fit_anchors(box_set(*kinds), settings())
    assert fit.before.reach50 < 0.3
    assert anchor_recall(box_set(*kinds, seed=1), fit.anchors).reach50 > 0.97
    assert fit.anchors.strides == (4,)
    assert fit == fit_anchors(box_set(*kinds), settings())


def test_each_shape_is_on_a_level_that_can_see_it_and_a_rare_class_is_not_forgotten():
    objects = box_set((3000, 90, 90), (5, 500, 300), (300, 14, 14))
    anchors = fit_anchors(objects, settings()).anchors
    assert best_anchors(objects, anchors)[0].min() > 0.5
    for stride, shapes in zip(anchors.strides, anchors.level_shapes(), strict=True):
        assert all(2 < (w * h) ** 0.5 / stride < 12.1 for w, h in shapes)


def test_small_objects_do_not_share_a_level_with_far_larger_ones():
    objects = box_set((1400, 80, 80), (100, 32, 32))
    _, strides = best_anchors(objects, fit_anchors(objects, settings()).anchors)
    assert not set(strides[objects.labels == 0]) & set(strides[objects.labels == 1])


def test_large_objects_need_no_fine_level():
    assert fit_anchors(box_set((300, 220, 160)), settings()).anchors.strides[0] >= 16


def test_without_a_pyramid_the_stride_stays():
    fit = fit_anchors(box_set((300, 40, 40), (300, 400, 400)), settings("anchors=paper", "model.fpn=false"))
    assert (fit.anchors.strides, fit.changed) == ((16,), True)


def test_without_a_pyramid_or_a_stride_the_map_is_the_papers():
    fit = fit_anchors(box_set((300, 32, 32)), settings("anchors=auto", "model.fpn=false"))
    assert fit.anchors.strides == (16,)


def test_shapes_are_fitted_on_just_the_strides_that_the_user_gives():
    objects = box_set((300, 12, 60))
    fit = fit_anchors(objects, load_config("custom", ["anchors.strides=[8,16,32]"]))
    assert fit.anchors.strides == (8, 16, 32)
    assert fit.before.reach50 < 0.3 and anchor_recall(objects, fit.anchors).reach50 > 0.9


def test_anchors_that_are_as_good_are_kept():
    objects = box_set((300, 40, 60))
    good = fit_anchors(objects, settings()).anchors
    again = fit_anchors(objects, settings("seed=1").model_copy(update={"anchors": good}))
    assert (again.anchors, again.changed) == (good, False)


def test_the_advised_input_size_is_enough():
    small = box_set((100, 4, 4))
    enough = int(size_advice(small, Input(short_side=400)).rpartition("input.short_side=")[2].split()[0])
    assert size_advice(small._replace(boxes=small.boxes * enough / 400), Input(short_side=enough)) is None
    assert (
        size_advice(small._replace(boxes=small.boxes * (enough - 32) / 400), Input(short_side=enough - 32))
        is not None
    )


def test_clustering_finds_planted_shapes_and_is_seeded():
    shapes = box_set((900, 10, 40), (600, 100, 20), (500, 200, 200)).shapes
    found = cluster(shapes, 3, seed=0)
    np.testing.assert_allclose(found.shapes, [(10, 40), (100, 20), (200, 200)], rtol=0.04)
    assert found.shares.tolist() == [0.45, 0.3, 0.25]
    assert found.mean_iou == pytest.approx(centred_ious(shapes, found.shapes).max(axis=1).mean())
    np.testing.assert_array_equal(cluster(shapes, 7, seed=3).shapes, cluster(shapes, 7, seed=3).shapes)


def test_clustering_copes_with_fewer_shapes_than_k():
    found = cluster(np.array([[3.0, 4], [3, 4], [10, 2]]), 9, seed=0)
    assert (found.shapes.tolist(), found.mean_iou) == ([[3, 4], [10, 2]], 1)


def test_the_audit_by_hand():
    # Four 16 px anchors with gaps between them. One object is on an anchor, one inside another, one in a gap.
    config = settings("anchors.strides=32", "anchors.shapes=[[[16,16]]]", "anchors.center_offset=0.5")
    boxes = np.array([[8.0, 8, 24, 24], [40, 40, 48, 48], [26, 26, 36, 36]])
    objects = BoxSet(boxes, np.full((3, 2), 64), np.array([0, 1, 1]), np.zeros(3, int))
    audit = audit_anchors(objects, config.anchors, config.anchor_target, ["a", "b"], 0)
    keys = ("reach50", "mean_iou", "positives", "fallback_only", "unmatched", "count")
    assert [audit[key] for key in keys] == pytest.approx([1 / 3, 1.25 / 3, 2 / 3, 1 / 3, 1 / 3, 4])
    assert [audit["by_class"]["b"][key] for key in keys[:5]] == pytest.approx([0, 0.125, 0.5, 0.5, 0.5])
    assert {name: group["boxes"] for name, group in audit["by_size"].items()} == {
        "8 to 16 px": 2,
        "16 to 32 px": 1,
    }


def test_the_printed_yaml_gives_the_fitted_anchors_when_pasted(devkit, tmp_path, capsys):
    def report(config):
        words = [config, f"data.root={devkit / 'VOC2007'}", "input.short_side=64", "--out", tmp_path]
        assert main(["anchors", *map(str, words), "--json", str(tmp_path / "a.json")]) == 0
        return json.loads((tmp_path / "a.json").read_text())

    first = report(CUSTOM)
    assert first["yaml"] in capsys.readouterr().out
    assert (first["boxes"], len(list(tmp_path.glob("*.png")))) == (24, 4)
    assert first["fitted"]["reach70"] > first["current"]["reach70"]
    pasted = write(tmp_path / "mine.yaml", f"base: {CUSTOM}\n{first['yaml']}")
    assert not load_config(pasted).anchors.auto
    assert report(pasted)["current"] == first["fitted"]


def test_auto_is_stored_with_the_weights_and_poor_fixed_anchors_are_pointed_out(devkit, tmp_path):
    data = [f"data.root={devkit / 'VOC2007'}", "train.steps=1"]
    stored = read_info(train(tiny_config(*data, "anchors=auto"), tmp_path / "auto").weights).config.anchors
    assert stored.shapes and not stored.auto
    assert (
        "Anchor recall is only 0%"
        in train(tiny_config(*data, "anchors=paper"), tmp_path / "poor").log.read_text()
    )


def test_retinanet_gets_stride_4_only_when_most_objects_are_small():
    config, mostly_small = load_config("free_anchor"), box_set((900, 41, 41), (100, 80, 75))
    assert fit_anchors(mostly_small, config).anchors == fit_anchors(mostly_small, settings()).anchors
    assert fit_anchors(mostly_small, config).anchors.strides[0] == 4
    assert fit_anchors(box_set((900, 82, 82), (100, 32, 32)), config).anchors.strides[0] == 8
