import numpy as np
import pytest
import torch
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.roi_heads import maskrcnn_inference, maskrcnn_loss
from torchvision.ops import MultiScaleRoIAlign

from frcnn.config import load_config
from frcnn.models.build import build_detector
from frcnn.models.mask_head import mask_targets
from frcnn.models.pooling import Features
from frcnn.ops.table import make_table
from frcnn.structures.padded import PaddedInstances
from tests.helpers import RECIPE, TINY_MASKS, random_batch, tiny_config

STRIDES = (4, 8, 16, 32)


@pytest.fixture(scope="module")
def twins():
    """The mask branch of the paper's recipe and torchvision's, with the same weights and feature maps."""
    torch.manual_seed(0)
    tiny = [
        "model.backbone=test_resnet",
        "model.pretrained=false",
        "model.fpn_channels=8",
        "roi_head.hidden=8",
    ]
    config = load_config("coco_masks", [*tiny, "roi_head.aligned=false"])
    ours = build_detector(config, 3).roi_head.mask_branch
    theirs = torch.nn.Sequential(MaskRCNNHeads(8, [256] * 4, 1), MaskRCNNPredictor(256, 256, 4))
    state = {
        key: tensor.normal_(0, 0.1) if "bias" in key else tensor
        for key, tensor in theirs.state_dict().items()
    }
    state["1.mask_fcn_logits.weight"].mul_(0.2)
    renamed = {
        f"trunk.{3 * i}.{kind}": state[f"0.{i}.0.{kind}"] for i in range(4) for kind in ("weight", "bias")
    }
    renamed["upsample.weight"] = state["1.conv5_mask.weight"].permute(2, 3, 1, 0).flatten(0, 2)
    renamed["upsample_bias"] = state["1.conv5_mask.bias"]
    renamed["classify.weight"] = state["1.mask_fcn_logits.weight"][1:, :, 0, 0]
    renamed["classify.bias"] = state["1.mask_fcn_logits.bias"][1:]
    ours.load_state_dict(renamed)
    maps = {stride: 10 * torch.randn(1, 8, 256 // stride, 256 // stride) for stride in STRIDES}
    pool = MultiScaleRoIAlign(list(map(str, STRIDES)), 14, 2)

    def their_logits(rois):
        return theirs(pool({str(stride): each for stride, each in maps.items()}, [rois], [(256, 256)]))

    return ours, Features(make_table(maps), {}), their_logits, theirs


def test_the_masks_are_torchvisions(twins):
    ours, features, their_logits, _ = twins
    boxes, labels = (
        torch.tensor([[3.5, 9, 60, 41.2], [20, 30, 250, 255], [100, 100, 104, 109]]),
        torch.tensor([2, 0, 1]),
    )
    with torch.no_grad():
        got = ours.predict(features, PaddedInstances.ground_truth(boxes[None], labels[None])).box_masks[0]
        expected = maskrcnn_inference(their_logits(boxes), [labels + 1])[0][:, 0]
    assert expected.std() > 0.05
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_the_loss_and_its_gradient_are_torchvisions(twins):
    """At 56 pixels a side, an object's stored mask has its own pixels, so only the resampling can differ."""
    ours, features, their_logits, theirs = twins
    y, x = np.indices((256, 256))
    pixels = torch.tensor(np.hypot(x - 67.5, y - 77.5).clip(0, 27) % 27 > 9)  # a ring
    rois = torch.tensor([[40.0, 50, 96, 106], [33.3, 55.1, 90.8, 112.4], [45.5, 44.2, 101, 99.9]])
    objects = PaddedInstances.ground_truth(rois[:1].expand(1, 3, 4), torch.ones(1, 3, dtype=torch.long))
    objects = objects.replace(box_masks=255 * pixels[50:106, 40:96].byte().expand(1, 3, 56, 56))

    got = ours.losses(features, rois[None], objects)["roi_mask"]
    matched = [torch.zeros(3, dtype=torch.long)]
    expected = maskrcnn_loss(their_logits(rois), [rois], [pixels[None].byte()], [torch.tensor([2])], matched)
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=0)
    (got + expected).backward()
    gradient, wanted = ours.trunk[0].weight.grad, theirs[0][0][0].weight.grad
    assert (gradient - wanted).norm() < 0.01 * wanted.norm()


def test_a_target_is_the_share_of_each_cell_that_the_object_covers():
    left_half = torch.tensor([[255, 0], [255, 0]], dtype=torch.uint8)
    objects = PaddedInstances.ground_truth(torch.tensor([[[10.0, 10, 30, 50]]]), torch.zeros(1, 1).long())
    # The RoI's cells are 20 pixels a side, and the object's pixels lie between x 10 and 20, and y 10 and 50.
    got = mask_targets(
        objects.replace(box_masks=left_half[None, None]), torch.tensor([[[-5.0, 0, 35, 40]]]), 2
    )
    assert got[0, 0].tolist() == [[0.125, 0.125], [0.25, 0.25]]


def test_an_object_with_only_a_box_trains_the_box_and_not_the_mask():
    model, batch = build_detector(tiny_config(*RECIPE, *TINY_MASKS), 3), random_batch()

    def losses(has_mask, fill):
        masks = torch.where(has_mask[..., None, None], 255, fill).expand(-1, -1, 56, 56).byte()
        return model(batch._replace(gt=batch.gt.replace(box_masks=masks, has_mask=has_mask))).terms

    some = batch.gt.valid & torch.tensor([True, False, True, False])
    assert losses(some, 0) == losses(some, 255)
    none, everything = losses(torch.zeros_like(some), 0), losses(batch.gt.valid, 0)
    assert none.pop("roi_mask") == 0 < everything.pop("roi_mask")
    assert none == everything


def test_skipping_the_padded_rois_on_a_cpu_leaves_the_loss_as_it_is(monkeypatch):
    model, batch = build_detector(tiny_config(*TINY_MASKS, "proposal_target.samples=64"), 3), random_batch()
    masks = torch.randint(256, (2, 4, 56, 56), dtype=torch.uint8)
    batch, counts = batch._replace(gt=batch.gt.replace(box_masks=masks, has_mask=batch.gt.valid)), []
    model.roi_head.mask_branch.register_forward_hook(lambda _, __, logits: counts.append(logits.shape[1]))
    got = model(batch).terms
    monkeypatch.setattr("frcnn.models.branch.trimmed", lambda index, valid: (index, valid))
    torch.testing.assert_close(got, model(batch).terms)
    assert counts[0] < counts[1] == 16
