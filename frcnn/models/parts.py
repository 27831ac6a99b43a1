"""The parts of a detector that a caller can give as Python objects. docs/extending.md has examples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from frcnn.utils.errors import UserError

if TYPE_CHECKING:  # `import frcnn` does not import PyTorch
    from torch import nn

    from frcnn.models.losses import BoxLoss
    from frcnn.models.matching import Matching
    from frcnn.models.roi_head import RoIHead
    from frcnn.stages.anchor_target import AnchorTargetLayer
    from frcnn.stages.detection import DetectionLayer
    from frcnn.stages.proposal import ProposalLayer
    from frcnn.stages.proposal_target import ProposalTargetLayer
    from frcnn.stages.sampling import Sampler

# These shape training alone, so weights open without them.
TRAINING_ONLY = (
    "box_loss",
    "rpn_box_loss",
    "sampler",
    "matching",
    "anchor_target_layer",
    "proposal_target_layer",
)


class HeadInputs(NamedTuple):
    """What a RoI head is made from."""

    configured: RoIHead  # the head that the config describes, to wrap or to take parts from
    channels: int
    strides: list[int]
    num_classes: int


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Each that is given takes the place of the one that the config describes."""

    backbone: nn.Module | None = None  # from normalised images [B, 3, H, W] to a list of feature maps
    roi_head: Callable[[HeadInputs], RoIHead] | None = None  # such as a class
    box_loss: BoxLoss | None = None  # of the RoI head, or of RetinaNet
    rpn_box_loss: BoxLoss | None = None
    sampler: Sampler | None = None  # of the proposal target layer
    matching: Matching | None = None
    proposal_layer: ProposalLayer | None = None
    anchor_target_layer: AnchorTargetLayer | None = None
    proposal_target_layer: ProposalTargetLayer | None = None
    detection_layer: DetectionLayer | None = None

    def names(self) -> dict[str, str]:
        """What each given part is called. A weights file keeps this, as words for a message."""
        given: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            key: getattr(part, "__name__", type(part).__name__)
            for key, part in given.items()
            if part is not None
        }

    def require(self, saved: Mapping[str, str], weights: object) -> None:
        """`saved` are the `names` of the parts that the weights were trained with."""
        missing = [key for key in saved if key not in TRAINING_ONLY and getattr(self, key, None) is None]
        if missing:
            wanted = ", ".join(f"{key}=<your {saved[key]}>" for key in missing)
            raise UserError(
                f"{weights} was trained with parts of your own. Open it from Python, "
                f"with parts=frcnn.Parts({wanted})."
            )


def as_parts(parts: Parts | None) -> Parts:
    if not isinstance(parts, Parts | None):
        raise UserError(f"parts= takes frcnn.Parts(backbone=..., ...), not a {type(parts).__name__}.")
    return parts or Parts()
