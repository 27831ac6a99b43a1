"""What every detector is: a backbone with anchors on it, and the methods that training and scoring call.

B images, G objects, N anchors, K scores an anchor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from frcnn.anchors.grid import AnchorGrid, make_grid
from frcnn.config import Config
from frcnn.errors import UserError
from frcnn.models.backbone import PROBE_SIZE, Backbone
from frcnn.models.fast_conv import use_fast_convs
from frcnn.models.folding import fold_frozen_norms, set_eps
from frcnn.models.fpn import FeaturePyramid
from frcnn.stages.detection import DetectionLayer
from frcnn.stages.proposal import predicted_boxes
from frcnn.stages.trace import Survivors, Trace
from frcnn.tensors import Batch, Detections


class Losses(NamedTuple):
    terms: dict[str, Tensor]  # scalars, whose sum is minimised
    stats: dict[str, dict[str, Tensor]]  # by stage, what it took in and let through in each image
    served: dict[str, Tensor]  # [B, G] masks of the objects that the stages matched and sampled


class Dense(NamedTuple):
    """The prediction at every anchor."""

    grid: AnchorGrid
    logits: Tensor  # [B, N, K]
    deltas: Tensor  # [B, N, 4] unweighted

    def within_reach(self, image_sizes: Tensor) -> Survivors:
        """Every anchor, as it lies and as the network moves it."""
        moved = predicted_boxes(self.deltas, self.grid.boxes, image_sizes)
        both = torch.cat([self.grid.boxes.expand_as(moved), moved], 1)
        return Survivors(both, self.grid.over_image(image_sizes).repeat(1, 2))


class OutputRows(NamedTuple):
    """What the rows of an output layer stand for. They run by anchor shape, then class, then value."""

    by_shape: bool
    by_class: bool
    units: tuple[float, ...] = (1.0,)  # the factor on each value
    background: bool = False  # a class before the others


class Detector(nn.Module, ABC):
    def __init__(self, config: Config, classes: int, strides: Collection[int], load_pretrained: bool) -> None:
        """Builds the maps at `strides`. A subclass adds its heads, and then calls `_finish`."""
        super().__init__()
        self.config, self.classes, self.strides = config, classes, sorted(strides)
        model = config.model
        if not model.fpn and len(self.strides) > 1:
            raise UserError(
                "model.fpn: false gives one feature map. Set anchors.strides to one, such as [16]."
            )
        self.backbone = Backbone(model, None if model.fpn else self.strides[0], load_pretrained)
        self.channels = model.fpn_channels if model.fpn else self.backbone.channels[self.strides[0]]
        self.fpn = (
            FeaturePyramid(self.backbone.channels, self.strides, self.channels, model.fpn_top)
            if model.fpn
            else nn.Identity()
        )
        self.detection_layer = DetectionLayer(config.detection)

    @abstractmethod
    def forward(self, batch: Batch, objects: Tensor | None = None) -> Losses:
        """The training pass.

        When `batch` is one of equal parts, `objects` is the whole's count, at least 1, over the number of
        parts. The mean of the parts' losses is then the whole's.
        """

    @abstractmethod
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        """The inference pass, with what each step let through."""

    @abstractmethod
    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        """The first head's prediction, from the result of `features`."""

    @abstractmethod
    def dense_parts(self) -> list[nn.Module]:
        """The networks, whose shapes follow from the batch's padded size alone."""

    @staticmethod
    @abstractmethod
    def output_layers(config: Config) -> dict[str, OutputRows]:
        """The layers that depend on the anchors or the classes, by name."""

    def detect(self, images: Tensor, image_sizes: Tensor) -> Detections:
        """Boxes are in the pixels of `images`."""
        return self.trace(images, image_sizes, from_anchors=False).filtered.detections

    def features(self, images: Tensor, image_sizes: Tensor) -> tuple[dict[int, Tensor], AnchorGrid]:
        features = self.fpn(self.backbone(images, image_sizes))
        maps = {stride: features[stride] for stride in self.strides}
        map_sizes = [maps[stride].shape[2:] for stride in self.config.anchors.strides]
        return maps, make_grid(self.config.anchors, map_sizes, images.device)

    def train(self, mode: bool = True) -> Self:
        """A frozen BatchNorm keeps its statistics too."""
        super().train(mode)
        for norm in self._batch_norms():
            if not any(parameter.requires_grad for parameter in norm.parameters()):
                norm.eval()
        return self

    def _finish(self, probe_heads: Callable[[], list[Tensor]] = list) -> None:
        """Freeze the norms and switch on the fast paths. `probe_heads` runs any head that has norms."""
        config = self.config.model
        if config.norm_is_frozen:
            for norm in self._batch_norms():
                norm.requires_grad_(False)
            image, size = torch.zeros(1, *PROBE_SIZE, 3, requires_grad=True), torch.tensor([PROBE_SIZE])
            fold_frozen_norms(self.eval(), lambda: [*self.backbone(image, size).values(), *probe_heads()])
        if config.norm_eps is not None:
            for norm in self._batch_norms():
                set_eps(norm, config.norm_eps)
        use_fast_convs(self)
        self.to(memory_format=torch.channels_last).train()

    def _batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]
