"""What every detector is: a backbone with anchors on it, and the methods that training and scoring call."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from frcnn.anchors.grid import AnchorGenerator, AnchorGrid
from frcnn.models.backbone import Backbone
from frcnn.models.losses import Losses
from frcnn.models.matching import Dense, Matching
from frcnn.stages.detection import DetectionLayer
from frcnn.stages.trace import Trace
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances


class Detector(nn.Module, ABC):
    def __init__(
        self,
        backbone: Backbone,
        fpn: nn.Module,
        anchor_generator: AnchorGenerator,
        matching: Matching,
        detection_layer: DetectionLayer,
        num_classes: int,
    ) -> None:
        """`fpn` takes the backbone's maps by stride, and gives those that the heads read."""
        super().__init__()
        self.backbone, self.fpn, self.anchor_generator = backbone, fpn, anchor_generator
        self.matching, self.detection_layer, self.num_classes = matching, detection_layer, num_classes

    def forward(self, batch: Batch, num_objects: Tensor | None = None) -> Losses:
        """The training pass.

        When `batch` is a micro-batch, `num_objects` is the whole batch's count, at least 1, over the number
        of micro-batches. The mean of their losses is then the whole batch's.
        """
        return self.losses(batch, batch.gt.valid.sum().clamp(min=1) if num_objects is None else num_objects)

    @abstractmethod
    def losses(self, batch: Batch, num_objects: Tensor) -> Losses: ...

    @abstractmethod
    def trace(self, images: Tensor, image_sizes: Tensor, from_anchors: bool = True) -> Trace:
        """The inference pass, with what each step let through."""

    @abstractmethod
    def at_anchors(self, maps: dict[int, Tensor], grid: AnchorGrid) -> Dense:
        """The first head's prediction, from the result of `features`."""

    def detect(self, images: Tensor, image_sizes: Tensor) -> PaddedInstances:
        """Boxes are in the pixels of `images`."""
        return self.trace(images, image_sizes, from_anchors=False).filtered.detections

    def features(self, images: Tensor, image_sizes: Tensor) -> tuple[dict[int, Tensor], AnchorGrid]:
        return self.pyramid(self.backbone(images, image_sizes))

    def pyramid(self, backbone_maps: dict[int, Tensor]) -> tuple[dict[int, Tensor], AnchorGrid]:
        maps = self.fpn(backbone_maps)
        levels = [maps[stride] for stride in self.anchor_generator.strides]
        return maps, self.anchor_generator([level.shape[2:] for level in levels], levels[0].device)

    def train(self, mode: bool = True) -> Self:
        """A frozen BatchNorm keeps its statistics too."""
        super().train(mode)
        for norm in self.modules():
            if isinstance(norm, _BatchNorm) and not any(each.requires_grad for each in norm.parameters()):
                norm.eval()
        return self
