import json

import pytest
import torch
from safetensors.torch import load_file
from torchvision.models.detection.retinanet import RetinaNetClassificationHead, RetinaNetRegressionHead
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelP6P7

from frcnn.cli.main import main
from frcnn.config import load_config, override_config
from frcnn.models.build import build_detector
from frcnn.models.fpn import FeaturePyramid
from frcnn.training.loop import train
from frcnn.weights.fine_tune import start_from
from tests.helpers import TINY, random_batch, tiny_config

ONE_STAGE = ["model.detector=retinanet", "anchor_target.positive_iou=0.5", "anchor_target.negative_iou=0.4"]


@pytest.mark.parametrize("objects", [(4, 2), (3, 1)])
def test_the_losses_match_torchvision(objects):
    model = build_detector(tiny_config(*ONE_STAGE, "retinanet.box_beta=0", "retinanet.prior=0.3"), 3)
    batch = random_batch(objects=objects)
    grid, logits, deltas, _ = model.at_anchors(*model.features(batch.images, batch.sizes))
    match = model.matching.anchor_target_layer.label(grid, batch.gt, batch.sizes).match
    matched = list(torch.where(match.positive, match.object_index, torch.where(match.negative, -1, -2)))
    targets = [
        {"boxes": boxes, "labels": labels}
        for boxes, labels in zip(batch.gt.boxes, batch.gt.labels, strict=True)
    ]
    outputs = {"cls_logits": logits, "bbox_regression": deltas}
    expected = {
        "class": RetinaNetClassificationHead(1, 1, 3).compute_loss(targets, outputs, matched),
        "box": RetinaNetRegressionHead(1, 1).compute_loss(targets, outputs, [grid.boxes] * 2, matched),
    }
    torch.testing.assert_close(model(batch).terms, expected)


def test_p3_to_p7_match_torchvision():
    widths = {4: 2, 8: 3, 16: 4, 32: 6}
    ours = FeaturePyramid(widths, [8, 16, 32, 64, 128], 5, top="conv")
    theirs = FeaturePyramidNetwork([3, 4, 6], 5, LastLevelP6P7(6, 5))
    own = [ours.lateral, ours.output, ours.above]
    for mine, other in zip((p for part in own for p in part.parameters()), theirs.parameters(), strict=True):
        other.data.copy_(mine)
    maps = {stride: torch.randn(1, width, 224 // stride, 160 // stride) for stride, width in widths.items()}
    expected = theirs({str(stride): maps[stride] for stride in (8, 16, 32)})
    torch.testing.assert_close(list(ours(maps).values()), list(expected.values()))


def test_the_two_recipes_differ_only_in_the_matching():
    plain, free = (load_config(name, TINY) for name in ("retinanet", "free_anchor"))
    assert override_config(plain, ["anchor_target.matching=free_anchor"]).model_dump() == free.model_dump()
    terms = [set(build_detector(config, 3)(random_batch()).terms) for config in (plain, free)]
    assert terms == [{"class", "box"}, {"bags", "background"}]


@pytest.mark.parametrize(
    "variant",
    [ONE_STAGE, [*ONE_STAGE, "anchor_target.matching=free_anchor"], ["anchor_target.matching=free_anchor"]],
    ids=["retinanet", "free anchor", "free anchor rpn"],
)
def test_it_learns_and_is_explained(variant, trained, tmp_path):
    quick = ["retinanet.depth=1", "train.steps=180", "eval.every=0", "train.checkpoint_epochs=99"]
    run = train(load_config(trained.config, [*variant, *quick]), tmp_path / "run")
    metrics = json.loads(run.metrics.read_text())
    assert metrics["ap50"] > 0.6

    assert main(["explain", str(run.path), "proposal.pre_nms_test=1", "--json", str(tmp_path / "e")]) == 0
    assert json.loads((tmp_path / "e").read_text())["largest_loss"]["key"] == "proposal.pre_nms_test"
    page = (run.path / "report.html").read_text()
    assert (
        page.count('alt="Highest IoU')
        == page.count('alt="Preferred')
        == 5 * ("anchor_target.matching=free_anchor" in variant)
    )


def test_fine_tuning_keeps_the_rows_of_known_shapes_and_classes(trained, tmp_path):
    first = train(load_config(trained.config, [*ONE_STAGE, "train.steps=1"]), tmp_path)
    config = load_config(first.config, ["anchors.ratios=[2,3]"])
    model = build_detector(config, 2)
    start_from(first.weights, model, config, ["purple", "red"])  # from ratios 0.5, 1, 2 and blue, green, red
    saved = load_file(first.weights)
    assert torch.equal(model.towers.classify.weight[1], saved["towers.classify.weight"][2 * 3 + 2])
    assert torch.equal(model.towers.regress.weight[:4], saved["towers.regress.weight"][8:])

    config = load_config(first.config, ["anchor_target.matching=free_anchor"])
    free = build_detector(config, 1)
    assert start_from(first.weights, free, config, ["red"]).endswith(
        "untrained: the deltas of towers.regress."
    )
    assert "towers.classify" in start_from(trained.weights, free, config, ["red"])
