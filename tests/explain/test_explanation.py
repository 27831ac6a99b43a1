import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import frcnn
from frcnn.anchors.recall import best_anchors
from frcnn.data.loader.box_sets import training_box_set
from frcnn.data.records import Split
from frcnn.evaluation.metrics import score
from frcnn.evaluation.rare_classes import rare_class_note
from frcnn.evaluation.thresholds import best_threshold, class_thresholds
from frcnn.evaluation.voc import outcomes
from frcnn.explain.error_costs import error_costs
from frcnn.explain.errors import errors_at, judge_split
from frcnn.explain.funnel import Funnel, at_threshold, collect_funnel, follow_objects
from frcnn.inference.trained import open_run
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_from_pixels
from frcnn.structures.shapes import shape_column
from frcnn.utils.progress import silent
from tests.drawn_shapes import box_of, rectangle
from tests.helpers import record, write_voc


@pytest.fixture
def explained(trained, tmp_path):
    def run(*overrides):
        (tmp_path / "report.html").unlink(missing_ok=True)
        frcnn.explain(trained.path, *overrides, quick=True, out=tmp_path, json=tmp_path / "e.json")
        return json.loads((tmp_path / "e.json").read_text())

    return run


@pytest.mark.parametrize(
    ("planted", "step", "key"),
    [
        (["anchors.sizes=[3,200]"], "anchors", "anchors"),
        (["proposal.pre_nms_test=1"], "pre_nms_top_k", "proposal.pre_nms_test"),
        (["proposal.min_size=60"], "min_size", "proposal.min_size"),
        (["proposal.min_objectness=0.9999999"], "min_objectness", "proposal.min_objectness"),
        (
            ["roi_head.cascade=[0.6]", "roi_head.cascade_min_score=1"],
            "cascade_min_score",
            "roi_head.cascade_min_score",
        ),
        (["proposal.post_nms_test=1"], "post_nms_top_k", "proposal.post_nms_test"),
        (["roi_head.box_weights=[0.01,0.01,0.01,0.01]"], "box", "input.short_side"),
        (["detection.score_threshold=1"], "score", "detection.score_threshold"),
        (["detection.max_detections=1"], "max_detections", "detection.max_detections"),
    ],
)
def test_a_planted_cause_is_named_and_the_funnel_adds_up(
    planted, step, key, explained, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr("frcnn.stages.proposal.ALWAYS_LIKELY", 1)
    report = explained(*planted)

    assert (report["largest_loss"]["step"], report["largest_loss"]["key"]) == (step, key)
    assert list(report["funnel"].values()) == (10 - np.cumsum(list(report["lost"].values()))).tolist()
    assert len(report["missed"]) == 10 - report["found"] == 10 - np.trace(report["confusion"])
    assert report["found"] == round(10 * (report["metrics"]["recall"] or 0))
    for groups in (report["by_class"], report["by_size"], report["by_ratio"]):
        assert sum(group["lost"][step] for group in groups.values()) == report["lost"][step]
    assert (
        report["funnel"]["neighbour"]
        == frcnn.evaluate(trained.path, *planted, out=tmp_path)["true_positives"]
    )


@pytest.mark.parametrize(("key", "step"), [("proposal.nms_iou", "nms"), ("detection.nms_iou", "final_nms")])
def test_harsh_nms_is_named_where_objects_touch(key, step, explained, tmp_path):
    corners = [(4 + 17 * i, 8 + 19 * (i % 2)) for i in range(5)]
    pairs = {
        name: ((64, 96), [(name, (x, y, x + 22, y + 26)) for x, y in corners]) for name in ("red", "green")
    }
    write_voc(tmp_path / "pairs", tmp_path / "pairs", pairs)
    data = [
        f"data.root={tmp_path / 'pairs'}",
        "data.val=all",
        "anchors.sizes=[20,200]",
    ]  # one level, so one NMS
    report = explained(*data, f"{key}=0")
    assert report["largest_loss"]["key"] == key
    assert report["lost"][step] > explained(*data)["lost"][step]


def test_a_head_that_names_every_class_wrongly_loses_them_at_class(trained):
    _, engine, dataset = open_run(trained.path, ["detection.score_threshold=0.3"], silent)
    with torch.no_grad():
        for parameter in engine.model.roi_head.classify.parameters():
            parameter[1:] = parameter[1:].roll(1, 0)
    records = dataset.splits["val"].records
    funnel = collect_funnel(records, follow_objects(engine, records))
    assert funnel.steps[np.bincount(funnel.passed).argmax()] == "class"


def test_training_counts_show_objects_that_no_anchor_matches(explained, trained):
    _, engine, dataset = open_run(trained.path, [], silent)
    objects = training_box_set(dataset.splits["val"].records, engine.config)
    ious = np.sort(best_anchors(objects, engine.config.anchors)[0])  # in closed form, with no matcher
    above_four = f"anchor_target.positive_iou={ious[3:5].mean()}"
    keys = ("objects", "matched_to_an_anchor", "matched_without_the_fallback", "sampled_for_the_RPN")

    def counts(*overrides):
        training = explained(*overrides, "anchor_target.samples=1000")["training"]
        return [training[key] for key in keys]

    assert counts(above_four) == [10, 10, 6, 10]
    assert counts(above_four, "anchor_target.promote_best=false") == [10, 6, 6, 6]
    assert counts("anchors.sizes=[3,200]", "anchor_target.promote_best=false") == [10, 0, 0, 0]


def test_each_validation_logs_the_funnel(trained):
    last = EventAccumulator(str(trained.path)).Reload().Scalars("funnel/11_neighbour")
    assert len(last) == 2
    assert last[-1].value == pytest.approx(json.loads(trained.metrics.read_text())["true_positives"] / 10)


def test_false_positives_confusion_and_threshold_by_hand():
    first, second = [0, 0, 10, 10], [20, 0, 30, 10]
    gt = [record([first, second, [50, 50, 60, 60]], labels=[0, 1, 1])]
    boxes = [first, first, second, [0, 0, 10, 3], [20, 0, 30, 3], [80, 80, 90, 90], [50, 50, 60, 60]]
    found = [
        Instances(
            boxes=np.array(boxes, float),
            scores=np.array([9, 8, 7, 6, 5, 4, 1]) / 10,
            labels=np.array([0] * 6 + [1]),
        )
    ]
    kinds, confusion = errors_at(judge_split(gt, found), 2, score=0.4)
    assert kinds == {
        "duplicate": 1,
        "wrong_class": 1,
        "loose_box": 1,
        "wrong_class_and_box": 1,
        "background": 1,
    }
    assert confusion.tolist() == [[1, 0, 0], [1, 0, 1], [4, 0, 0]]
    assert best_threshold(judge_split(gt, found).outcomes(2)) == best_threshold(outcomes(gt, found, 2))
    assert best_threshold(outcomes(gt, found, 2)) == pytest.approx((0.9, 1, 1 / 3, 0.5))


@pytest.mark.parametrize(
    ("box", "label", "kind"),
    [
        ([0, 0, 10, 5], 0, "duplicate"),
        ([20, 0, 30, 5], 0, "wrong_class"),
        ([0, 0, 10, 4.9], 0, "loose_box"),
        ([0, 0, 10, 1], 0, "loose_box"),
        ([5, 0, 30, 10], 0, "loose_box"),  # nearer to the other class's object, but short of covering it
        ([0, 0, 10, 4.9], 1, "wrong_class_and_box"),
        ([0, 0, 10, 0.9], 0, "background"),
        ([50, 50, 90, 90], 0, "background"),  # on a crowd of another class
    ],
)
def test_each_kind_of_false_positive_by_hand(box, label, kind):
    gt = [record([[0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 90, 90]], labels=[0, 1, 1], crowd=[2])]
    found = [
        Instances(
            boxes=np.array([[0, 0, 10, 10], box], float),
            scores=np.array([0.9, 0.8]),
            labels=np.array([0, label]),
        )
    ]
    kinds, confusion = errors_at(judge_split(gt, found), 2, score=0.5)
    assert {name: count for name, count in kinds.items() if count} == {kind: 1}
    assert confusion[1].tolist() == ([1, 0, 0] if kind == "wrong_class" else [0, 0, 1])


def test_what_fixing_each_kind_would_gain_by_hand():
    a, b, c, d = ([x, 0, x + 10, 10] for x in (0, 20, 40, 60))
    gt = [record([a, b, c, d], labels=[0, 0, 0, 0])]
    boxes = np.array([[80, 80, 90, 90], a, a, [20, 0, 30, 3], c], float)
    judged = judge_split(
        gt, [Instances(boxes=boxes, scores=np.array([9, 8, 7, 6, 5]) / 10, labels=np.array([0, 0, 0, 0, 1]))]
    )
    gains = {each["kind"]: each["ap50_gain"] for each in error_costs(judged, ["a", "b"])}
    now = 1 / 2 / 4  # one of four objects, found second
    fixed = {"background": 1 / 4, "loose_box": (1 / 2 + 2 / 4) / 4, "wrong_class": (1 / 2 + 2 / 5) / 4}
    fixed |= {"missed": 1 / 2 / 3, "duplicate": now, "wrong_class_and_box": now}
    assert gains == pytest.approx({kind: ap - now for kind, ap in fixed.items()})
    assert list(gains.values()) == sorted(gains.values(), reverse=True)


def test_one_object_of_a_rare_class_decides_no_cost_and_is_reported():
    boxes, classes = np.array([[x, 0, x + 4, 4] for x in range(0, 55, 5)], float), ["minibus", "truck"]
    gt = [record(boxes, labels=[0] * 10 + [1])]
    found = [Instances(boxes=boxes, scores=np.linspace(0.9, 0.5, 11), labels=np.zeros(11, int))]
    wrong_class = next(
        each for each in error_costs(judge_split(gt, found), classes) if each["kind"] == "wrong_class"
    )
    assert (wrong_class["ap50_gain"], wrong_class["by_class"]) == (0, {"minibus": 0, "truck": 1})

    metrics = score(Split("val", gt, [1, 2]), found, classes, 100)
    assert metrics["ap"] == pytest.approx(0.5)
    assert rare_class_note(metrics) == (
        "1 class has too few objects to score reliably: truck (1 object). "
        "Without this class, AP is 1.000 and AP50 is 1.000."
    )


@pytest.mark.parametrize("step", ["mask", "rotated_box"])
def test_the_last_steps_by_hand(step):
    """The four objects have a good detection, a weak one, one with only a good upright box, and none."""

    def diagonal_bars(turns):
        corners = np.array([rectangle((15 + 25 * i, 15), (28, 2), turn) for i, turn in enumerate(turns)])
        boxes = np.array([box_of(each) for each in corners])
        if step == "rotated_box":
            return {"boxes": boxes, "corners": corners}
        bars = [np.eye(20, dtype=bool)[:: np.sign(turn)] for turn in turns]
        return {
            "boxes": boxes,
            "shapes": shape_column([mask_from_pixels(bar, 5 + 25 * i, 5) for i, bar in enumerate(bars)]),
        }

    gt = replace(
        record([], size=(40, 120)),
        objects=Instances.labelled(labels=np.zeros(4, int), **diagonal_bars([45] * 4)),
    )
    found = Instances(
        labels=np.zeros(3, int), scores=np.array([0.9, 0.2, 0.8]), **diagonal_bars([45, 45, -45])
    )
    judged, index = judge_split([gt], [found]), np.arange(4)
    by_boxes = Funnel(("anchors",), np.array([1, 1, 1, 0]), 0 * index, index, 0 * index, np.ones((4, 2)))

    assert at_threshold(by_boxes, judged, 0.5).remaining() == {"anchors": 3, "threshold": 2, step: 1}
    assert at_threshold(by_boxes, judged, 0.85).remaining() == {"anchors": 3, "threshold": 1, step: 1}
    kinds, confusion = errors_at(judged, 1, 0.5)
    assert (kinds["loose_box"], kinds["background"], confusion.tolist()) == (1, 0, [[1, 3], [1, 0]])


def test_each_class_has_its_own_threshold_unless_it_is_rare():
    boxes = np.array([[x, 0, x + 4, 4] for x in range(0, 110, 5)], float)
    labels = [0] * 10 + [1] * 10 + [2] * 2
    scores = [0.8] * 10 + [0.3004] * 10 + [0.9, 0.1] + [0.5] * 5
    found = Instances(
        boxes=np.vstack([boxes, boxes[:5] + 50]), scores=np.array(scores), labels=np.array(labels + [0] * 5)
    )
    own, low, rare = class_thresholds(judge_split([record(boxes, labels)], [found]).outcomes(3))
    assert (own, low, rare) == ((0.8, 1, 1, 1), (0.3, 1, 1, 1), (0.1, 1, 1, 1))


def test_tensorboard_has_the_classes_the_threshold_the_gradient_and_the_settings(trained):
    events, metrics = EventAccumulator(str(trained.path)).Reload(), json.loads(trained.metrics.read_text())
    assert events.Scalars("class_ap/red")[-1].value == pytest.approx(metrics["per_class"]["red"]["ap"])
    assert all(0.5 < events.Scalars(f"val/{name}")[-1].value <= 1 for name in ("precision", "recall"))
    assert all(0 < point.value < np.inf for point in events.Scalars("train/grad_norm"))
    (content,) = events.PluginTagToContent("hparams").values()
    assert parse_session_start_info_plugin_data(content).hparams["train.lr"].number_value == 0.003
