"""The base class of the detectors, with the methods that training and inference call."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from frcnn.anchors.grid import AnchorGenerator, AnchorGrid
from frcnn.models.backbone import Backbone
from frcnn.models.losses import Losses
from frcnn.models.matching import Dense, Matching
from frcnn.stages.detection import DetectionStage
from frcnn.stages.trace import Trace
from frcnn.structures.batch import Batch
from frcnn.structures.box_coder import BoxCoder
from frcnn.structures.padded import PaddedInstances


class Detector(nn.Module, ABC):
    """A backbone and a feature pyramid with anchors on it. A subclass adds the heads."""

    def __init__(
        self,
        backbone: Backbone,
        fpn: nn.Module,
        anchor_generator: AnchorGenerator,
        matching: Matching,
        detection_layer: DetectionStage,
        num_classes: int,
        anchor_coder: BoxCoder,
    ) -> None:
        """`fpn` turns the backbone's maps into the pyramid. `anchor_coder` decodes the anchors' deltas."""
        super().__init__()
        self.backbone, self.fpn, self.anchor_generator = backbone, fpn, anchor_generator
        self.matching, self.detection_layer, self.num_classes = matching, detection_layer, num_classes
        self.anchor_coder = anchor_coder

    def forward(self, batch: Batch, num_objects: Tensor | None = None) -> Losses:
        """Return the training losses of `batch`.

        Some losses are divided by `num_objects`, which defaults to the number of objects in `batch`. For a
        micro-batch, pass the whole batch's number (at least 1) divided by the number of micro-batches. The
        mean of the micro-batches' losses then equals the loss of the whole batch.
        """
        return self.losses(batch, batch.gt.valid.sum().clamp(min=1) if num_objects is None else num_objects)

    @abstractmethod
    def losses(self, batch: Batch, num_objects: Tensor) -> Losses:
        """Return the training losses. `forward` explains the arguments."""

    @abstractmethod
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        """Run inference, and return the boxes that survived each filter as well as the detections.

        With `from_anchors`, the record starts with every anchor, which takes more memory.
        """

    @abstractmethod
    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        """Return the prediction at every anchor, given the two results of `features`."""

    def detect(self, images: Tensor, image_sizes: Tensor) -> PaddedInstances:
        """Return the detections in `images` `[B, H, W, 3]`. The boxes are in the pixels of those images."""
        return self.trace(images, image_sizes, from_anchors=False).filtered.detections

    def features(self, images: Tensor, image_sizes: Tensor) -> tuple[dict[int, Tensor], AnchorGrid]:
        """Return the pyramid's feature maps by stride, and the anchors on them."""
        return self.pyramid(self.backbone(images, image_sizes))

    def pyramid(self, backbone_maps: dict[int, Tensor]) -> tuple[dict[int, Tensor], AnchorGrid]:
        """Return the same as `features`, starting from the backbone's maps."""
        maps = self.fpn(backbone_maps)
        levels = [maps[stride] for stride in self.anchor_generator.strides]
        return maps, self.anchor_generator([level.shape[2:] for level in levels], levels[0].device)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. A frozen BatchNorm stays in evaluation mode, and so keeps its statistics."""
        super().train(mode)
        for norm in self.modules():
            if isinstance(norm, _BatchNorm) and not any(each.requires_grad for each in norm.parameters()):
                norm.eval()
        return self
