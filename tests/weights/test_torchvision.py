import copy
import re

import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.v2.functional import pil_to_tensor

import frcnn
from frcnn.config import load_config, override_config
from frcnn.models.build import build_detector
from frcnn.structures.batch import Batch
from frcnn.weights.file import load_model, read_weights
from frcnn.weights.fine_tune import start_from
from tests.helpers import ground_truth


@pytest.fixture(scope="module")
def theirs():
    """`fasterrcnn_resnet50_fpn` as it is built for the COCO weights, with lively random ones."""
    torch.manual_seed(0)
    model = FasterRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 91, 128, 213).eval()
    overwrite_eps(model, 0.0)
    for key, tensor in model.state_dict().items():
        if key.endswith("running_var"):  # so small that eps matters
            tensor.uniform_(0.5e-3, 1.5e-3)
        elif re.search(r"(bn\d|downsample.1).weight", key):
            tensor.fill_(0.01 if "bn3" in key else 0.03)
        elif key.endswith(("running_mean", "bias")):
            tensor.normal_(0, 0.05)
    model.roi_heads.box_predictor.cls_score.weight.data *= 20
    model.rpn.post_nms_top_n = lambda: 200
    return model


@pytest.fixture(scope="module")
def saved(theirs, tmp_path_factory):
    path = tmp_path_factory.mktemp("torchvision") / "coco.pth"
    torch.save(theirs.state_dict(), path)
    return path


@pytest.mark.parametrize("size", [(512, 600), (301, 213), (100, 137)], ids=["upright", "wide", "enlarged"])
def test_we_return_torchvisions_detections(theirs, saved, size):
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize(
        size if size[0] < 512 else (430, 600)
    )
    with torch.no_grad():
        expected = theirs([pil_to_tensor(photo) / 255])[0]
    detector = frcnn.load(
        saved, "device=cpu", "precision=fp32", "input.short_side=128", "proposal.post_nms_test=200"
    )
    got = detector(photo)
    assert len(got.scores) > 20
    assert [detector.category_ids[label] for label in got.labels] == expected["labels"].tolist()
    np.testing.assert_allclose(got.boxes, expected["boxes"], atol=0.01, rtol=0)
    np.testing.assert_allclose(got.scores, expected["scores"], atol=1e-4, rtol=0)


def test_older_key_names_and_a_training_scripts_wrapping_change_nothing(theirs, saved, tmp_path):
    old = {
        "module." + re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", key): tensor
        for key, tensor in theirs.state_dict().items()
    }
    assert {"module.rpn.head.conv.bias", "module.backbone.fpn.inner_blocks.0.bias"} <= old.keys()
    torch.save({"model": old, "epoch": 3}, tmp_path / "old.pt")
    torch.testing.assert_close(read_weights(tmp_path / "old.pt")[1], read_weights(saved)[1], atol=0, rtol=0)


def test_fine_tuning_keeps_the_rows_of_coco_names_in_any_case(theirs, saved):
    model = build_detector(load_config("from_coco"), 2, load_pretrained=False)
    assert start_from(saved, model, load_config("from_coco"), ["Dog", "yeti"]).endswith(
        "untrained: the classes yeti."
    )
    assert torch.equal(
        model.roi_head.classify.weight[:2], theirs.roi_heads.box_predictor.cls_score.weight[[0, 18]]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [({"conv.weight": torch.ones(1)}, "not a state dict"), (re.compile(""), "not safe")],
)
def test_another_file_is_refused(content, message, tmp_path):
    torch.save(content, tmp_path / "other.pth")
    with pytest.raises(frcnn.UserError, match=message):
        frcnn.load(tmp_path / "other.pth")


def test_the_losses_and_gradients_are_torchvisions(theirs, saved, tmp_path):
    """Every candidate is sampled, so that both learn from the same anchors and RoIs."""
    everything = [
        "anchor_target.samples=100000",
        "proposal_target.samples=1000",
        "proposal.post_nms_train=50",
    ]
    info, tensors = read_weights(saved)
    ours = load_model(tensors, override_config(info.config, everything), 90).train()
    theirs = copy.deepcopy(theirs).train()
    theirs.rpn.fg_bg_sampler.batch_size_per_image = 100000
    theirs.roi_heads.fg_bg_sampler.batch_size_per_image = 1000
    theirs.rpn.post_nms_top_n = lambda: 50
    objects, labels = torch.tensor([[10.0, 13, 51, 62], [70, 30, 181, 119]]), torch.tensor([3, 17])
    image = torch.randint(256, (128, 192, 3), dtype=torch.uint8)

    batch = Batch(
        image[None], torch.tensor([[128, 192]]), torch.tensor([0]), ground_truth([objects], [labels])
    )
    got = ours(batch).terms
    expected = theirs([image.permute(2, 0, 1) / 255], [{"boxes": objects, "labels": labels + 1}])
    names = ("loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg")
    torch.testing.assert_close(list(got.values()), [expected[name] for name in names], rtol=1e-4, atol=1e-6)

    sum([*got.values(), *expected.values()]).backward()
    gradients = {key: p.grad for key, p in theirs.named_parameters() if p.requires_grad}
    torch.save(theirs.state_dict() | gradients, tmp_path / "gradients.pth")
    wanted = read_weights(tmp_path / "gradients.pth")[1]  # under our names and in our layouts
    learning = {key: p.grad for key, p in ours.named_parameters() if p.requires_grad}
    assert sum(map(torch.numel, learning.values())) > 41e6
    assert max((grad - wanted[key]).norm() / wanted[key].norm() for key, grad in learning.items()) < 1e-2
