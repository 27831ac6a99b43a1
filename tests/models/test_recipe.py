"""Tests of the parts that custom.yaml adds to the paper's detector."""

import json
import math

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch.utils._pytree import tree_map
from torchvision.ops import generalized_box_iou_loss, roi_align

import frcnn
from frcnn.anchors.grid import AnchorGrid, GridLevel
from frcnn.models.build import build_detector
from frcnn.models.losses import Regression, giou_loss
from frcnn.models.matching import Dense, SampledMatching
from frcnn.models.pooling import BackboneClassifier
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal import Proposals
from frcnn.stages.proposal_target import RoiTargets
from frcnn.structures.batch import Batch
from frcnn.structures.box_coder import DeltaCoder
from frcnn.training.optimizer import make_optimizer
from frcnn.training.trainer import Trainer
from frcnn.utils.runtime import Runtime
from tests.helpers import RECIPE, TINY, ground_truth, random_batch, random_boxes, tiny_config


def test_the_giou_loss_is_torchvisions():
    rng = np.random.default_rng(0)
    references, gt_boxes = (random_boxes(rng, 50, 60, 60)[None] for _ in range(2))
    regression = Regression(torch.randn(1, 50, 4) / 3, references, gt_boxes, DeltaCoder())
    torch.testing.assert_close(giou_loss(regression), generalized_box_iou_loss(regression.boxes, gt_boxes))


@pytest.mark.parametrize("samples", [8, 2], ids=["all anchors", "one positive for both"])
def test_the_nearest_matchings_losses_by_hand(samples):
    anchors = torch.tensor([[0.0, 0, 10, 8], [0, 2, 10, 10], [40, 0, 50, 10], [70, 0, 80, 10]])
    dense = Dense(
        AnchorGrid(anchors, (GridLevel(1, 1, 4, 1),)),
        torch.tensor([[[0.0], [0], [0], [-30]]]),
        torch.zeros(1, 4, 4),
    )
    batch = Batch(None, torch.tensor([[1, 4]]), torch.tensor([0]), ground_truth([[[0.0, 0, 10, 10]]]))
    terms = SampledMatching(NearestAnchorTargetLayer(2, samples), None)(dense, batch, torch.tensor(1)).terms
    # Two positives at IoU 0.8 and one hard negative, all scoring 0.5, over 2 anchors for the one object.
    assert terms["objectness"].item() == pytest.approx(math.log(2) * (2 * 0.3**2 + 0.5**2) / 2)
    assert terms["box"].item() == pytest.approx(0.2)


def test_a_score_learns_the_iou_of_its_refined_box():
    head = build_detector(tiny_config(*RECIPE), 2).roi_head
    rois, gt_boxes = torch.tensor([[[0.0, 0, 10, 5]] * 2]), torch.tensor([[[0.0, 0, 10, 10]] * 2])
    deltas = torch.tensor([0, 5, 0, 0.0]).expand(1, 2, 1, 4) + torch.tensor([0, 0, 0, 5 * math.log(1.5)])
    logits = torch.tensor([[[0.5, 0.1, 0.4]] * 2]).log()
    targets = RoiTargets(rois, torch.tensor([[2, 0]]), torch.tensor([[True, True]]), None, gt_boxes)
    expected = -(0.75 * math.log(0.4) + 0.25 * math.log(0.5) + math.log(0.5)) / 2
    assert head.loss_terms(logits, deltas, targets)["roi_class"].item() == pytest.approx(expected)


@pytest.mark.parametrize("shared", [True, False])
def test_a_cascade_refines_twice_and_joins_the_passes_and_the_objectness(shared, monkeypatch):
    head, seen = build_detector(tiny_config(*RECIPE, f"roi_head.shared_box={shared}"), 2).roi_head, []

    def forward(features, rois):
        seen.append(rois.flatten().tolist())
        probabilities = [[0.3, 0.1, 0.6], [0.5, 0.1, 0.4]][len(seen) - 1]
        deltas = torch.tensor([[0.0, 0, 0, 0], [5, 0, 0, 0]])  # the second class moves by half its width
        return torch.tensor([[probabilities]]).log(), deltas[None, None, int(shared) :]

    monkeypatch.setattr(head, "forward", forward)
    proposals = Proposals(
        torch.tensor([[[0.0, 0, 10, 10]]]), torch.tensor([[0.4]]), torch.tensor([[True]]), None, {}, {}
    )
    found = head.detect(None, proposals, torch.tensor([[99, 99]])).detections
    assert seen == [[0, 0, 10, 10], [5, 0, 15, 10]]
    assert found.boxes[0, 1].tolist() == [10, 0, 20, 10]
    assert found.scores[0].tolist() == pytest.approx([0.1**0.7 * 0.4**0.3, 0.5**0.7 * 0.4**0.3])


@pytest.mark.parametrize("objects", [(5, 0), (4, 2), (0, 0)])
def test_micro_batches_give_the_whole_batchs_gradients(objects):
    def gradients(batches):
        torch.manual_seed(0)
        config = tiny_config(*RECIPE, "model.backbone=test_convnext", f"train.accumulate={len(batches)}")
        trainer = Trainer(build_detector(config, 3), config, Runtime(torch.device("cpu"), "fp32"), 2)
        return trainer.step(batches), [parameter.grad for parameter in trainer.model.parameters()]

    batch = random_batch(objects=objects)
    halves = [tree_map(lambda tensor, i=i: tensor[i : i + 1], batch) for i in range(2)]
    torch.testing.assert_close(gradients(halves), gradients([batch]), atol=1e-5, rtol=1e-4)


def test_the_learning_rate_falls_toward_the_backbones_input():
    config = tiny_config("train.backbone_lr=0.5", "train.layer_decay=0.1")
    model = build_detector(config, 3)
    optimizer, factors = make_optimizer(model, config.train)
    found = {
        p: factor
        for group, factor in zip(optimizer.param_groups, factors, strict=True)
        for p in group["params"]
    }
    backbone = [found.pop(parameter) for parameter in model.backbone.parameters()]
    assert backbone == sorted(backbone) and (backbone[0], backbone[-1]) == pytest.approx((0.5e-5, 0.5))
    assert set(found.values()) == {1}


def test_the_default_recipe_learns_and_works_by_tiles_and_in_explain(devkit, tmp_path):
    words = [
        "anchors.strides=[4,8]",
        "anchors.sizes=[20,30]",
        "train.steps=150",
        "train.lr=0.003",
        "eval.every=0",
    ]
    run = frcnn.train(devkit / "VOC2007", *TINY, *words, "train.checkpoint_epochs=99", out=tmp_path / "run")
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["ap50"] > 0.7
    assert frcnn.evaluate(run, "input.tile=64")["ap50"] > 0.6
    frcnn.explain(run, json=tmp_path / "report.json")
    assert (
        json.loads((tmp_path / "report.json").read_text())["funnel"]["neighbour"] == metrics["true_positives"]
    )


def test_a_pretrained_backbones_channels_reach_the_pyramid_standardised(devkit, tmp_path):
    source = timm.create_model("test_convnext")
    source.stem[1].bias.data[0] = 10  # one large constant channel, as trained ConvNeXts have
    save_file(source.state_dict(), tmp_path / "w.safetensors")
    words = [
        "model.backbone=test_convnext",
        "model.pretrained=true",
        f"model.pretrained_file={tmp_path}/w.safetensors",
    ]
    run = frcnn.train(
        devkit / "VOC2007", *TINY, *words, "train.steps=1", "train.lr=1e-9", out=tmp_path / "run"
    )
    backbone, maps = frcnn.load(run).model.backbone, []
    for sample in frcnn.dataset(devkit / "VOC2007").train:
        image = torch.from_numpy(sample.image[None])
        maps.append(backbone(image, torch.tensor([image.shape[1:3]]))[4][0].detach().flatten(1))
    assert backbone.norms["4"].shift[0] < -5
    deviation, mean = torch.std_mean(torch.cat(maps, 1), dim=1)
    assert mean.abs().max() < 0.4 and 0.6 < deviation.median() < 1.2


def test_the_backbones_logits_are_a_linear_classifier_of_its_pooled_maps():
    maps = {stride: torch.randn(2, 3 + stride // 16, 64 // stride, 96 // stride) for stride in (8, 16, 32)}
    classifier, rois = BackboneClassifier({8: 3, 16: 4, 32: 5}, 2), random_batch().gt.boxes
    assert not classifier.logits(maps, rois).any()
    torch.nn.init.normal_(classifier.weight)
    joined = torch.cat([maps[16], maps[32].repeat_interleave(2, 2).repeat_interleave(2, 3)], dim=1)
    pooled = roi_align(joined, list(rois), 1, 1 / 16, 3, aligned=True).view(2, -1, 9)
    torch.testing.assert_close(classifier.logits(maps, rois), pooled @ classifier.weight.T)
