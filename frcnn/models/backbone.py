"""The wrapper that turns any image network into a backbone, which returns feature maps by stride."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from frcnn.models.cell_norm import CellNorm
from frcnn.models.graph import parameters_behind
from frcnn.utils.errors import UserError

PROBE_SIZE = (128, 192)
PYRAMID_STRIDES = (4, 8, 16, 32)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """Normalises the images, runs a network on them, and freezes that network's early stages."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, body: nn.Module, pyramid: bool, frozen_stages: int | None, normalised_from: int | None = None
    ) -> None:
        """Run `body` once on a blank image to find its strides and channels.

        Args:
            body: Maps normalised images `[B, 3, H, W]` to a list of feature maps, with the finest first.
            pyramid: Whether a feature pyramid follows, which needs maps of several strides.
            frozen_stages: The number of early stages to freeze. None freezes up to two with stride at most 4.
            normalised_from: The maps with at least this stride go through a `CellNorm`.
        """
        super().__init__()
        self.body = body.eval()
        published = getattr(body, "pretrained_cfg", {})
        self.register_buffer("mean", 255 * torch.tensor(published.get("mean", IMAGENET_MEAN)))
        self.register_buffer("std", 255 * torch.tensor(published.get("std", IMAGENET_STD)))
        self.channels_last_output = str(getattr(body, "output_fmt", "")).endswith("NHWC")

        stages = self._probe()
        info = getattr(body, "feature_info", None)
        self.stage_strides: list[int] = (
            info.reduction()  # type: ignore[union-attr]
            if hasattr(info, "reduction")
            else [round(PROBE_SIZE[1] / maps.shape[3]) for maps in stages]
        )
        # A plain vision transformer has one resolution. Its last map is resized to make a pyramid.
        self.resampled = pyramid and len(set(self.stage_strides)) == 1
        self.channels = {
            stride: maps.shape[1] for stride, maps in self._by_stride(stages, *PROBE_SIZE).items()
        }
        normalised = [stride for stride in self.channels if normalised_from and stride >= normalised_from]
        self.norms = nn.ModuleDict({str(stride): CellNorm(self.channels[stride]) for stride in normalised})
        self._freeze(stages, frozen_stages)

    def forward(self, images: Tensor, image_sizes: Tensor) -> dict[int, Tensor]:
        """Return the maps `[B, C, h, w]` by stride, for `images` `[B, H, W, 3]` with values from 0 to 255."""
        _, height, width, _ = images.shape
        in_y = torch.arange(height, device=images.device) < image_sizes[:, :1]
        in_x = torch.arange(width, device=images.device) < image_sizes[:, 1:]
        if torch.compiler.is_exporting():  # the runtimes are slow on a last axis of only three channels
            inside = in_y[:, None, :, None].float() * in_x[:, None, None, :].float()
            scaled = (images.permute(0, 3, 1, 2) - self.mean[:, None, None]) / self.std[:, None, None]
            normalised = scaled * inside
        else:
            inside = in_y[:, :, None, None] & in_x[:, None, :, None]
            normalised = ((images - self.mean) / self.std * inside).permute(0, 3, 1, 2)
        maps = self._by_stride(self._stages(normalised), height, width)
        return maps | {int(stride): norm(maps[int(stride)]) for stride, norm in self.norms.items()}

    def _stages(self, images: Tensor) -> Sequence[Tensor]:
        stages = self.body(images)
        if isinstance(stages, Tensor):
            stages = [stages]
        elif isinstance(stages, Mapping):
            stages = list(stages.values())
        return [maps.permute(0, 3, 1, 2) for maps in stages] if self.channels_last_output else stages

    def _probe(self) -> Sequence[Tensor]:
        try:
            stages = self._stages(torch.zeros(1, 3, *PROBE_SIZE))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise UserError(
                f"The backbone must take images of any size, but failed on [1, 3, 128, 192] ({error}). "
                "Choose another model.backbone, such as a ResNet, ConvNeXt, EfficientNet, Swin or ViT."
            ) from error
        if any(maps.ndim != 4 for maps in stages):
            shapes = [list(maps.shape) for maps in stages]
            raise UserError(
                f"The backbone must return feature maps [B, C, h, w], but returns {shapes}. "
                "Remove its pooling and classifier layers."
            )
        return stages

    def _by_stride(self, stages: Sequence[Tensor], height: int, width: int) -> dict[int, Tensor]:
        if not self.resampled:
            return dict(zip(self.stage_strides, stages, strict=True))
        return {
            stride: F.interpolate(stages[-1], (-(-height // stride), -(-width // stride)), mode="bilinear")
            for stride in PYRAMID_STRIDES
        }

    def _freeze(self, stages: Sequence[Tensor], count: int | None) -> None:
        """Freeze the parameters of the first `count` stages, and any parameters that no stage uses."""
        if count is None:  # only stages that feed the next one count, as HRNet computes its finest map last
            pairs = pairwise(stages[: 1 + sum(stride <= 4 for stride in self.stage_strides[:2])])
            count = len(list(takewhile(lambda pair: _feeds(*pair), pairs)))
        if count > len(stages):
            raise UserError(
                f"model.frozen_stages is {count}, but the backbone has {len(stages)} stages here. "
                f"Set it to at most {len(stages)}."
            )
        learning = parameters_behind(stages) - parameters_behind(stages[:count])
        for parameter in self.body.parameters():
            parameter.requires_grad_(parameter in learning)


def _feeds(stage: Tensor, later: Tensor) -> bool:
    """Return whether the feature map `later` is computed from `stage`."""
    return parameters_behind([stage]) < parameters_behind([later])
