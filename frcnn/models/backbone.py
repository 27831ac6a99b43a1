"""Any timm model as a function from images to feature maps by stride."""

from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.config.model import Model
from frcnn.errors import UserError
from frcnn.models.graph import parameters_behind
from frcnn.models.timm_models import create_timm_model

PROBE_SIZE = (128, 192)
PYRAMID_STRIDES = (4, 8, 16, 32)
# What the families of models that are built for one image size call the option to accept any.
ANY_SIZE_OPTIONS = ({"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False})


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: Model, last_stride: int | None, load_pretrained: bool) -> None:
        """With `last_stride`, the stages after that stride are left out."""
        super().__init__()
        self.body = create_timm_model(config, load_pretrained, **_feature_options(config, last_stride))
        self.body.eval()
        published = self.body.pretrained_cfg
        self.register_buffer("mean", 255 * torch.tensor(published["mean"]))
        self.register_buffer("std", 255 * torch.tensor(published["std"]))
        self.stage_strides: list[int] = self.body.feature_info.reduction()
        self.channels_last_output = str(getattr(self.body, "output_fmt", "")).endswith("NHWC")
        # A plain vision transformer has one resolution. Its last map is resized to make a pyramid.
        self.resampled = config.fpn and len(set(self.stage_strides)) == 1

        try:
            stages = self._stages(torch.zeros(1, 3, *PROBE_SIZE))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"model.backbone: {config.backbone} takes images of one fixed size only ({error}). "
                "Choose another, such as a ResNet, ConvNeXt, EfficientNet, Swin or ViT."
            ) from error
        self.channels = {
            stride: maps.shape[1] for stride, maps in self._by_stride(stages, *PROBE_SIZE).items()
        }
        self._freeze(stages, config)

    def forward(self, images: Tensor, image_sizes: Tensor) -> dict[int, Tensor]:
        """`images` is `[B, H, W, 3]`, from 0 to 255. The maps are `[B, C, h, w]`, channels-last."""
        _, height, width, _ = images.shape
        in_y = torch.arange(height, device=images.device) < image_sizes[:, :1]
        in_x = torch.arange(width, device=images.device) < image_sizes[:, 1:]
        inside = in_y[:, :, None, None] & in_x[:, None, :, None]
        normalised = (images - self.mean) / self.std * inside
        return self._by_stride(self._stages(normalised.permute(0, 3, 1, 2)), height, width)

    def _stages(self, images: Tensor) -> list[Tensor]:
        stages = self.body(images)
        return [maps.permute(0, 3, 1, 2) for maps in stages] if self.channels_last_output else stages

    def _by_stride(self, stages: list[Tensor], height: int, width: int) -> dict[int, Tensor]:
        if not self.resampled:
            return dict(zip(self.stage_strides, stages, strict=True))
        return {
            stride: F.interpolate(stages[-1], (-(-height // stride), -(-width // stride)), mode="bilinear")
            for stride in PYRAMID_STRIDES
        }

    def _freeze(self, stages: list[Tensor], config: Model) -> None:
        count = config.frozen_stages
        if count is None:
            count = sum(stride <= 4 for stride in self.stage_strides[:2]) if config.pretrained else 0
        if count > len(stages):
            raise UserError(
                f"model.frozen_stages is {count}, but {config.backbone} has {len(stages)} stages here."
            )
        learning = parameters_behind(stages) - parameters_behind(stages[:count])
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in learning)


def _feature_options(config: Model, last_stride: int | None) -> dict[str, Any]:
    options: dict[str, Any] = {"features_only": True}
    try:
        blank = create_timm_model(config, False, **options)
    except (RuntimeError, AttributeError) as error:
        raise UserError(
            f"model.backbone: timm gives no feature maps for {config.backbone} ({error}). Choose another."
        ) from error
    if blank.pretrained_cfg.get("fixed_input_size"):
        for extra in ANY_SIZE_OPTIONS:
            with suppress(TypeError):
                create_timm_model(config, False, **options, **extra)
                options |= extra
                break
    if last_stride is not None:
        strides = blank.feature_info.reduction()
        if last_stride not in strides:
            raise UserError(
                f"anchors.strides: {config.backbone} has maps at strides {sorted(set(strides))}, "
                f"not at {last_stride}."
            )
        indices = zip(blank.feature_info.out_indices, strides, strict=True)
        options["out_indices"] = [index for index, stride in indices if stride <= last_stride]
    return options
