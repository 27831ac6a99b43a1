"""The RoI head: pool each RoI, describe it by one vector, and predict its class and box.

B images, R RoIs an image, P bins a side, C channels, K classes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from frcnn.config.model import Model, RoiHead
from frcnn.errors import UserError
from frcnn.models.timm_models import create_timm_model
from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import FeatureTable


class BoxHead(nn.Module):
    def __init__(
        self, config: RoiHead, strides: Sequence[int], trunk: nn.Module, width: int, classes: int
    ) -> None:
        """`trunk` maps pooled RoIs `[B * R, P, P, C]` to vectors of `width`."""
        super().__init__()
        self.config, self.strides, self.trunk = config, strides, trunk
        # PyTorch's default initialisation. The paper's far smaller one starves the trunk in short runs.
        self.classify = nn.Linear(width, classes + 1)
        self.regress = nn.Linear(width, 4 if config.shared_box else classes * 4)

    def forward(self, table: FeatureTable, rois: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[B, R, 1 + K]`, background first, and each class's deltas `[B, R, K, 4]`."""
        config = self.config
        pooled = roi_align(table, rois, self.strides, config.pool_size, config.sampling_ratio, config.aligned)
        vectors = self.trunk(pooled.flatten(0, 1)).unflatten(0, rois.shape[:2])
        logits, deltas = self.classify(vectors).float(), self.regress(vectors).float()
        return logits, deltas.unflatten(-1, (-1, 4)).expand(-1, -1, logits.shape[-1] - 1, -1)


class Conv5(nn.Module):
    """A ResNet's last stage, run on each RoI and averaged."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, pooled: Tensor) -> Tensor:
        return self.stage(pooled.permute(0, 3, 1, 2)).mean(dim=(2, 3))


def make_trunk(
    config: RoiHead, model: Model, strides: Sequence[int], channels: int, load_pretrained: bool
) -> tuple[nn.Module, int]:
    """The trunk of the configured kind, and the width of its output."""
    if config.kind == "mlp":
        return _two_layers(channels * config.pool_size**2, config.hidden, dropout=0), config.hidden

    family, part = ("ResNet", "layer4") if config.kind == "conv5" else ("VGG", "pre_logits.fc2")
    donor = create_timm_model(model, load_pretrained)
    if part not in dict(donor.named_modules()) or list(strides) != [16]:
        raise UserError(
            f"roi_head.kind: {config.kind} needs a {family} as model.backbone and anchors.strides: [16]. "
            "With other backbones or strides, use roi_head.kind: mlp."
        )
    if config.kind == "conv5":
        return Conv5(donor.layer4), donor.num_features

    # timm keeps fc6 and fc7 as convolutions. As matrices over channels-last bins they do the same.
    fc6, fc7 = donor.pre_logits.fc1, donor.pre_logits.fc2
    trunk = _two_layers(fc6.weight[0].numel(), fc7.out_channels, dropout=0.5)
    with torch.no_grad():
        for linear, conv in zip((m for m in trunk if isinstance(m, nn.Linear)), (fc6, fc7), strict=True):
            linear.weight.copy_(conv.weight.permute(0, 2, 3, 1).flatten(1))
            linear.bias.copy_(conv.bias)
    return trunk, fc7.out_channels


def _two_layers(inputs: int, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs, width),
        nn.ReLU(inplace=True),
        nn.Dropout(dropout),
        nn.Linear(width, width),
        nn.ReLU(inplace=True),
        nn.Dropout(dropout),
    )
