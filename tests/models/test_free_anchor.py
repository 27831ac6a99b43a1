import math

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import box_iou

from frcnn.anchors.grid import AnchorGrid, GridLevel
from frcnn.models.build import build_detector
from frcnn.models.build_stages import build_free_anchor_matching
from frcnn.models.matching import Dense
from frcnn.structures.batch import Batch
from frcnn.training.trainer import Trainer
from frcnn.utils.runtime import Runtime
from tests import references
from tests.helpers import ground_truth, random_batch, settings, tiny_config

FREE = "anchor_target.matching=free_anchor"
DETECTORS = ["model.detector=retinanet", "model.detector=faster_rcnn"]


def by_the_formulas(logits, deltas, anchors, usable, objects, labels, crowds, bag_size=50):
    """The paper's formulas as they are written, in float64, one object at a time."""
    weights, coder = torch.tensor([10.0, 10, 5, 5]).double(), BoxCoder((1, 1, 1, 1))
    positive = negative = 0
    for image, (own, classes) in enumerate(zip(objects, labels, strict=True)):
        kept = anchors[usable[image]].double()
        scores, moves = logits[image, usable[image]].sigmoid(), deltas[image, usable[image]]
        q = torch.zeros_like(scores)
        for box, label in zip(own.double(), classes, strict=True):
            bag = box_iou(box[None], kept)[0].argsort(descending=True)[:bag_size]
            error = ((moves[bag] - coder.encode_single(box.expand(len(bag), 4), kept[bag])) * weights).abs()
            smooth_l1 = torch.where(error < 0.11, error**2 / (2 * 0.11), error - 0.11 / 2).sum(1)
            x = scores[bag, label] * torch.exp(-0.75 * smooth_l1)
            positive = positive - ((x / (1 - x)).sum() / (1 / (1 - x)).sum()).log()

            ious = box_iou(box[None], coder.decode_single(moves.detach(), kept))[0]
            if ious.max() > 0.6:
                q[:, label] = torch.maximum(q[:, label], ((ious - 0.6) / (ious.max() - 0.6)).clip(0, 1))
        in_crowd = [
            any(references.shared_area(a, crowd) > references.area(a) / 2 for crowd in crowds[image].tolist())
            for a in kept.tolist()
        ]
        p = (scores * (1 - q))[~torch.tensor(in_crowd)]
        negative = negative + (-(p**2) * (1 - p).log()).sum()
    count = max(1, sum(map(len, objects)))
    return 0.5 * positive / count, 0.5 * negative / (bag_size * count)


def ours(logits, deltas, anchors, gt, widths=None, *overrides):
    """The anchors stand for one row of cells at stride 1, so an image of width w may use the first w."""
    grid = AnchorGrid(anchors, (GridLevel(1, 1, len(anchors), 1),))
    sizes = torch.tensor([[1, width] for width in widths or [len(anchors)] * len(logits)])
    matching = build_free_anchor_matching(settings(*overrides))
    return matching(Dense(grid, logits, deltas), Batch(None, sizes, None, gt), gt.valid.sum().clamp(min=1))


def central_boxes(rng, count):
    """All hold the point (50, 50), so that no two anchors tie at IoU 0."""
    return torch.tensor(50 + rng.uniform(4, 30, (count, 4)) * [-1, -1, 1, 1], dtype=torch.float32)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("count", "objects", "classes"),
    [(200, (7, 3), 3), (200, (5, 0), 1), (90, (0, 0), 2), (12, (2, 4), 2)],
    ids=["classes", "objectness", "no objects", "bags larger than the anchor count"],
)
def test_the_loss_and_its_gradients_are_the_formulas(seed, count, objects, classes, monkeypatch):
    monkeypatch.setattr("frcnn.stages.matching.CPU_PAIRS", 4 * count)  # two objects at a time
    rng = np.random.default_rng(seed)
    anchors, widths = central_boxes(rng, count), [count, count * 2 // 3]
    boxes = [central_boxes(rng, n) for n in objects]
    labels = [torch.tensor(rng.integers(classes, size=n)) for n in objects]
    crowds = [torch.tensor([[20.0, 20, 55, 80]]), torch.zeros(0, 4)]
    inputs = [torch.tensor(rng.normal(0, s, (2, count, n))) for s, n in ((3, classes), (0.1, 4))]
    exact, single = ([x.to(kind).requires_grad_() for x in inputs] for kind in (torch.float64, torch.float32))

    usable = [torch.arange(count) < width for width in widths]
    expected = by_the_formulas(*exact, anchors, usable, boxes, labels, crowds)
    got = ours(*single, anchors, ground_truth(boxes, labels, crowds), widths).terms

    for name, wanted in zip(("bags", "background"), expected, strict=True):
        assert got[name].item() == pytest.approx(torch.as_tensor(wanted).item(), rel=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(sum(got.values()), single),
        torch.autograd.grad(sum(expected), exact, materialize_grads=True),
        check_dtype=False,
        rtol=1e-3,
        atol=1e-5,
    )


def test_a_best_iou_of_exactly_the_threshold_leaves_the_anchor_background():
    logits, deltas = torch.zeros(1, 1, 1, requires_grad=True), torch.zeros(1, 1, 4, requires_grad=True)
    terms = ours(logits, deltas, torch.tensor([[0.0, 0, 10, 10]]), ground_truth([[[0.0, 0, 10, 6]]])).terms
    assert terms["background"].item() == pytest.approx(0.5 * 0.25 * math.log(2) / 50)
    assert all(g.isfinite().all() for g in torch.autograd.grad(sum(terms.values()), [logits, deltas]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0.0, 300.0])
@pytest.mark.parametrize("logit", [-1e4, -120.0, 120.0, 1e4])
def test_saturated_predictions_give_the_limit_and_finite_gradients(logit, offset, dtype):
    box = [0.0, 0, 10, 10]
    logits = torch.full((1, 2, 1), logit, dtype=dtype, requires_grad=True)
    deltas = torch.tensor([[[offset, 0, 0, 0]] * 2], requires_grad=True)
    terms = ours(logits, deltas, torch.tensor([box, box]), ground_truth([[box]])).terms
    error = 0.75 * max(0, 10 * offset - 0.055)
    assert terms["bags"].item() == pytest.approx(0.5 * (max(0, -logits[0, 0].item()) + error), 1e-4, 1e-6)
    gradients = torch.autograd.grad(sum(terms.values()), [logits, deltas])
    assert all(tensor.isfinite().all() for tensor in (*terms.values(), *gradients))


def test_an_object_with_no_usable_anchor_adds_nothing():
    logits, deltas = torch.zeros(1, 1, 1, requires_grad=True), torch.zeros(1, 1, 4, requires_grad=True)
    gt, outside = ground_truth([[[0.0, 0, 1, 1]]]), torch.tensor([[-9.0, -9, 9, 9]])
    losses = ours(logits, deltas, outside, gt, None, "anchor_target.border=0")
    assert sum(losses.terms.values()) == 0 and not losses.gt_matched["overlapped_by_its_bag"].any()
    assert not any(g.any() for g in torch.autograd.grad(sum(losses.terms.values()), [logits, deltas]))


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("objects", [(4, 2), (0, 0)])
def test_bf16_gives_nearly_the_float32_loss_and_reaches_every_parameter(detector, objects):
    model, batch = build_detector(tiny_config(FREE, detector), 3), random_batch(objects=objects)
    exact = model(batch).terms
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(batch).terms
    sum(rounded.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for name in (name for name in exact if not name.startswith("roi")):
        torch.testing.assert_close(rounded[name], exact[name], rtol=0.1, atol=1e-6)


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("objects", [(5, 0), (1, 0), (0, 0)])
def test_a_batch_in_parts_is_normalised_by_all_its_objects(detector, objects):
    def gradients(parts):
        torch.manual_seed(0)
        config = tiny_config(FREE, detector, "model.backbone=test_convnext", f"train.accumulate={len(parts)}")
        trainer = Trainer(build_detector(config, 3), config, Runtime(torch.device("cpu"), "fp32"), 2)
        return trainer.step(parts), [parameter.grad for parameter in trainer.model.parameters()]

    batch = random_batch(objects=objects)
    halves = [tree_map(lambda tensor, i=i: tensor[i : i + 1], batch) for i in range(2)]
    torch.testing.assert_close(gradients(halves), gradients([batch]))
