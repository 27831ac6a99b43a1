import copy

import pytest
import torch
from timm.layers import convert_sync_batchnorm
from torch import nn

from frcnn.models.build import build_detector
from frcnn.models.folding import FoldedConv, fold_frozen_norms
from tests.helpers import random_batch, tiny_config

C4 = ["model.fpn=false", "anchors.strides=[16]", "roi_head.kind=conv5"]


def with_real_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.weight, module.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                nn.init.normal_(tensor, std=0.1)
    return model


@pytest.mark.parametrize(
    "overrides", [[], C4, ["model.backbone=test_efficientnet"], ["model.backbone=densenet121"]]
)
def test_folding_keeps_the_losses_the_gradients_and_the_state_dict(overrides, monkeypatch):
    config, batch = tiny_config("model.pretrained=true", *overrides), random_batch()
    folded = copy.deepcopy(build_detector(config, 3, load_pretrained=False))
    monkeypatch.setattr("frcnn.models.build.fold_frozen_norms", lambda model, probe: None)
    plain = with_real_statistics(build_detector(config, 3, load_pretrained=False))
    folded.load_state_dict(plain.state_dict())

    def losses_and_gradients(model):
        terms = model.double()(batch).terms
        return terms, torch.autograd.grad(
            sum(terms.values()), [p for p in model.parameters() if p.requires_grad]
        )

    assert sum(isinstance(module, FoldedConv) for module in folded.modules()) > 8
    torch.testing.assert_close(
        losses_and_gradients(folded), losses_and_gradients(plain), atol=1e-5, rtol=1e-4
    )


def test_a_convolution_whose_output_is_also_used_elsewhere_is_left_alone():
    conv, norm = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2).eval().requires_grad_(False)

    def probe():
        hidden = conv(torch.zeros(1, 2, 1, 1))
        return [norm(hidden) + hidden]

    fold_frozen_norms(nn.Sequential(conv, norm), probe)
    assert type(conv) is nn.Conv2d


def folded_and_plain(monkeypatch, *overrides):
    config = tiny_config("model.pretrained=true", *overrides)
    folded = build_detector(config, 3, load_pretrained=False)
    monkeypatch.setattr("frcnn.models.build.fold_frozen_norms", lambda model, probe: None)
    plain = with_real_statistics(build_detector(config, 3, load_pretrained=False))
    folded.load_state_dict(plain.state_dict())
    return folded, plain


def maps(model):
    batch = random_batch()
    return model.backbone(batch.images, batch.sizes)


@pytest.mark.parametrize(
    ("backbone", "convert"),
    [("test_resnet", nn.SyncBatchNorm.convert_sync_batchnorm), ("test_efficientnet", convert_sync_batchnorm)],
)
def test_sync_batch_norm_is_applied_once(backbone, convert, monkeypatch):
    folded, plain = folded_and_plain(monkeypatch, f"model.backbone={backbone}")
    torch.testing.assert_close(maps(convert(folded).train()), maps(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_efficientnet"])
def test_an_unfrozen_norm_learns_and_can_be_frozen_again(backbone, monkeypatch):
    models = folded_and_plain(monkeypatch, f"model.backbone={backbone}")
    for model in models:
        model.requires_grad_(True).train()
        sum(each.square().mean() for each in maps(model).values()).backward()
        torch.optim.SGD(model.backbone.parameters(), 0.1).step()
        model.requires_grad_(False).train()
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(*map(maps, models), atol=1e-4, rtol=1e-4)
