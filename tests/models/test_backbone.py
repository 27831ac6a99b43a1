import pytest
import timm
import torch
from safetensors.torch import save_file

from frcnn.models import timm_models
from frcnn.models.build import build_detector
from frcnn.utils.errors import UserError
from tests.helpers import random_batch, tiny_config

C4 = ["model.fpn=false", "anchors.strides=[16]", "anchors.scales=[2,4]"]


def saved_weights(name, path, without=None):
    model = timm.create_model(name).eval()
    save_file({k: v for k, v in model.state_dict().items() if k != without}, path)
    return model, [f"model.backbone={name}", "model.pretrained=true", f"model.pretrained_file={path}"]


@pytest.mark.parametrize(
    "name",
    [
        "mobilenetv3_small_050",
        "test_efficientnet",
        "test_convnext",
        "test_vit",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_each_family_of_backbones_trains_and_detects(name):
    model, batch = build_detector(tiny_config(f"model.backbone={name}"), 3), random_batch()
    sum(model(batch).terms.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert model.eval().detect(batch.images, batch.sizes).valid.any()


def test_pretrained_weights_are_loaded_and_the_early_stages_and_norms_frozen(tmp_path):
    source, overrides = saved_weights("test_resnet", tmp_path / "w.safetensors")
    model = build_detector(tiny_config(*overrides), 3)
    body = model.backbone.body
    model(random_batch())

    assert all(torch.equal(tensor, source.state_dict()[key]) for key, tensor in body.state_dict().items())
    learning = {name: p for name, p in body.named_parameters() if p.requires_grad}
    assert {name.partition(".")[0] for name in learning} == {"layer2", "layer3", "layer4"}
    assert all(parameter.ndim == 4 for parameter in learning.values())


def test_the_conv5_head_is_the_resnets_own_last_stage(tmp_path):
    source, overrides = saved_weights("test_resnet", tmp_path / "w.safetensors")
    model = build_detector(tiny_config(*overrides, *C4, "roi_head.kind=conv5"), 3)
    pooled = torch.randn(2, model.backbone.channels[16], 7, 7)
    torch.testing.assert_close(
        model.roi_head.trunk(pooled.permute(0, 2, 3, 1)), source.layer4(pooled).mean((2, 3))
    )
    assert not hasattr(model.backbone.body, "layer4")


def test_the_vgg_head_is_the_pretrained_fc6_and_fc7(monkeypatch):
    source = timm.create_model("vgg11", num_classes=0).eval()
    create = timm_models.TimmModel.create
    monkeypatch.setattr(
        timm_models.TimmModel,
        "create",
        lambda self, **options: create(self, **options) if options else source,
    )
    model = build_detector(tiny_config("model.backbone=vgg11", *C4, "roi_head.kind=vgg"), 3).eval()
    pooled = torch.randn(2, 512, 7, 7)
    torch.testing.assert_close(
        model.roi_head.trunk(pooled.permute(0, 2, 3, 1)), source.pre_logits(pooled).flatten(1)
    )


def test_an_incomplete_weights_file_is_an_error(tmp_path):
    _, overrides = saved_weights("test_resnet", tmp_path / "w.safetensors", without="layer2.0.conv1.weight")
    with pytest.raises(UserError, match=r"w\.safetensors"):
        build_detector(tiny_config(*overrides), 3)


def test_a_hub_failure_is_an_error_and_not_a_random_start(monkeypatch):
    create = timm.create_model

    def offline(name, pretrained=False, **options):
        if pretrained:
            raise OSError("no route")
        return create(name, **options)

    monkeypatch.setattr(timm_models.timm, "create_model", offline)
    with pytest.raises(UserError, match=r"(?s)could not be loaded.*no route.*model\.pretrained=false"):
        build_detector(tiny_config("model.pretrained=true"), 3)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.backbone=hrnet_w18_small"],
        ["model.fpn=false", "anchors.strides=[4]"],
        ["model.backbone=test_convnext", "model.fpn=false", "anchors.strides=[4]"],
    ],
)
def test_by_default_most_of_a_pretrained_backbone_learns(overrides):
    backbone = build_detector(tiny_config("model.pretrained=true", *overrides), 3, False).backbone
    kernels = [parameter for parameter in backbone.parameters() if parameter.ndim > 1]
    assert sum(p.numel() for p in kernels if p.requires_grad) > 0.7 * sum(p.numel() for p in kernels)


@pytest.mark.parametrize("prefix", ["hf-hub:timm/", "hf_hub:timm/", "timm/"])
def test_timms_hub_names_need_no_network(prefix, tmp_path):
    source, overrides = saved_weights("test_resnet", tmp_path / "w.safetensors")
    model = build_detector(tiny_config(*overrides, f"model.backbone={prefix}test_resnet.r160_in1k"), 3)
    assert torch.equal(model.backbone.body.conv1[0].weight, source.conv1[0].weight)


def test_anyones_hub_model_is_loaded_by_its_own_description(tmp_path, monkeypatch):
    source = timm.create_model("test_resnet")
    timm.models.save_for_hf(source, tmp_path, safe_serialization=True)
    monkeypatch.setattr(
        "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: tmp_path / filename
    )
    model = build_detector(tiny_config("model.pretrained=true", "model.backbone=hf-hub:someone/theirs"), 3)
    assert torch.equal(model.backbone.body.conv1[0].weight, source.conv1[0].weight)
