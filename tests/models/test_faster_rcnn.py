import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.roi_heads import fastrcnn_loss

from frcnn.anchors.grid import AnchorGenerator, AnchorGrid
from frcnn.config.anchors import Anchors
from frcnn.models.build import build_detector
from frcnn.models.losses import SmoothL1
from frcnn.models.matching import Dense, SampledMatching
from frcnn.models.rpn_head import RpnHead
from frcnn.ops.table import make_table
from frcnn.stages.anchor_target import AnchorTargets
from frcnn.stages.proposal_target import RoiTargets
from frcnn.structures.boxes import take
from frcnn.utils.errors import UserError
from tests.helpers import random_batch, random_boxes, tiny_config


def losses_and_gradients(config, batch):
    torch.manual_seed(0)
    model = build_detector(config, 3)
    terms = model(batch).terms
    sum(terms.values()).backward()
    return terms, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def test_the_sampled_rpn_head_matches_the_dense_one_at_every_anchor():
    anchors = Anchors(strides=[4, 8], shapes=[[(4, 4), (2, 8)], [(8, 8), (4, 16), (16, 4)]])
    maps = {4: torch.randn(2, 6, 5, 7, requires_grad=True), 8: torch.randn(2, 6, 3, 1, requires_grad=True)}
    grid = AnchorGenerator.of(anchors)([(5, 7), (3, 1)], torch.device("cpu"))
    head = RpnHead(6, 8, 3, prior=0.5, delta_weights=(1, 2, 3, 4))
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    index = torch.stack([torch.randperm(len(grid.boxes)) for _ in range(2)])

    logits, deltas = head(maps, grid)
    dense, sampled = (logits.gather(1, index), take(deltas, index)), head.at(make_table(maps), grid, index)

    torch.testing.assert_close(sampled, dense, atol=1e-4, rtol=0)
    upstream, inputs = [torch.randn_like(each) for each in dense], [*maps.values(), *head.parameters()]
    gradients = (torch.autograd.grad(outputs, inputs, upstream) for outputs in (sampled, dense))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [[], ["model.fpn=false", "anchors.strides=[16]", "anchors.sizes=[16,48]"]])
def test_the_sampled_backward_gives_the_dense_gradients_for_the_whole_model(layout):
    batch = random_batch()
    sampled = losses_and_gradients(tiny_config(*layout), batch)
    dense = losses_and_gradients(tiny_config(*layout, "rpn.sampled_backward=false"), batch)
    torch.testing.assert_close(sampled, dense, atol=1e-5, rtol=1e-4)


def test_a_batch_with_no_objects_reaches_every_parameter_with_finite_gradients():
    terms, gradients = losses_and_gradients(tiny_config(), random_batch(objects=(0, 0)))
    assert terms["rpn_box"] == terms["roi_box"] == 0 < terms["rpn_objectness"]
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_bf16_gives_nearly_the_float32_rpn_losses():
    batch, model = random_batch(), build_detector(tiny_config(), 3)
    exact = model(batch).terms
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(batch).terms
    sum(rounded.values()).backward()
    assert all(loss.dtype == torch.float32 for loss in rounded.values())
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for name in ("rpn_objectness", "rpn_box"):
        torch.testing.assert_close(rounded[name], exact[name], rtol=0.03, atol=0)


def test_what_lies_in_the_padding_is_never_seen():
    batch, model = random_batch(), build_detector(tiny_config(), 3).eval()
    before = model.detect(batch.images, batch.sizes)
    batch.images[1, 56:], batch.images[1, :, 70:] = 0, 255
    after = model.detect(batch.images, batch.sizes)
    torch.testing.assert_close(after.tensors(), before.tensors(), atol=0, rtol=0)


def test_levels_that_nothing_reads_have_no_layers():
    fpn = build_detector(tiny_config("anchors.strides=[16,64]"), 3).fpn
    assert list(fpn.lateral) == list(fpn.output) == ["16", "32"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.fpn=false"], "one feature map"),
        (["model.fpn=false", "anchors.strides=[12]"], "not at 12"),
        (["anchors.strides=[8,100]"], r"no level at strides \[100\]"),
        (["model.fpn=false", "anchors.strides=[16]", "roi_head.kind=vgg"], "needs a VGG"),
        (["model.backbone=resnet500"], "Did you mean 'resnet50'"),
        (["model.backbone=resnet18.tv_1k"], "Did you mean 'resnet18.tv_in1k'"),
    ],
)
def test_impossible_networks_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        build_detector(tiny_config(*overrides), 3)


def test_the_head_losses_match_torchvision():
    rng = np.random.default_rng(0)
    rois, gt_boxes = (random_boxes(rng, 18, 50, 50) for _ in range(2))
    logits, deltas, classes = torch.randn(2, 9, 4), torch.randn(2, 9, 3, 4), torch.randint(4, (2, 9))
    targets = RoiTargets(rois.view(2, 9, 4), classes, classes >= 0, None, gt_boxes.view(2, 9, 4))
    got = build_detector(tiny_config(), 3).roi_head.loss_terms(logits, deltas, targets)
    with_background = F.pad(deltas, (0, 0, 1, 0)).reshape(18, 16)
    wanted = BoxCoder((10, 10, 5, 5)).encode_single(gt_boxes, rois)
    expected = fastrcnn_loss(logits.reshape(18, 4), with_background, list(classes), [wanted])
    torch.testing.assert_close((got["roi_class"], got["roi_box"]), expected)


def test_the_rpn_losses_by_hand_with_each_images_own_normaliser():
    logits = torch.tensor([[2.0, -1, 0, 3], [-1, 1, 50, 50]])
    positive = torch.tensor([[True, False, False, False], [True, False, False, False]])
    valid = torch.tensor([[True, True, True, True], [True, True, False, False]])
    anchors = torch.tensor([[0.0, 0, 10, 10]] * 4)
    gt_boxes = torch.tensor([[5.0, 0, 15, 10], [0, -10, 10, 0]])[:, None].expand(2, 4, 4)
    targets = AnchorTargets(torch.arange(4).expand(2, 4), positive, valid, gt_boxes, {}, {})
    dense = Dense(AnchorGrid(anchors, ()), logits[..., None], torch.ones(2, 4, 4))
    got = SampledMatching(lambda *_: targets, SmoothL1(0))(dense, random_batch(), None).terms
    # softplus of -2, -1, 0 and 3 in the first image, and of 1 and 1 in the second
    assert got["objectness"].item() == pytest.approx(
        ((0.1269 + 0.3133 + 0.6931 + 3.0486) / 4 + 1.3133) / 2, 1e-4
    )
    assert got["box"].item() == pytest.approx(((0.5 + 3) / 4 + (2 + 3) / 2) / 2)
