"""The parts of a detector that a caller can give as Python objects. docs/extending.md has examples."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from frcnn.utils.errors import UserError

if TYPE_CHECKING:  # `import frcnn` does not import PyTorch
    from torch import nn

    from frcnn.models.branch import RoIBranch
    from frcnn.models.losses import BoxLoss
    from frcnn.models.matching import Matching
    from frcnn.models.roi_head import RoIHead
    from frcnn.stages.anchor_target import AnchorTargetStage
    from frcnn.stages.detection import DetectionStage
    from frcnn.stages.proposal import ProposalStage
    from frcnn.stages.proposal_target import ProposalTargetStage
    from frcnn.stages.sampling import Sampler
    from frcnn.structures.box_coder import BoxCoder

# These parts affect only training, so weights can be opened without them.
TRAINING_ONLY = (
    "box_loss",
    "rpn_box_loss",
    "sampler",
    "matching",
    "anchor_target_layer",
    "proposal_target_layer",
)


class HeadInputs(NamedTuple):
    """What your class or function receives when it makes a RoI head or a branch."""

    configured: RoIHead  # the head that the config describes, which yours may wrap
    channels: int  # the number of channels of the pyramid's feature maps
    strides: list[int]  # the pyramid levels that RoIs are pooled from
    num_classes: int


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Your own objects, each of which replaces the part of the detector that the config describes.

    Example:
        >>> from frcnn.models.losses import giou_loss
        >>> Parts(box_loss=giou_loss).names()
        {'box_loss': 'giou_loss'}
    """

    backbone: nn.Module | None = None  # maps normalised images [B, 3, H, W] to a list of feature maps
    roi_head: Callable[[HeadInputs], RoIHead] | None = None  # a class or function that makes the head
    roi_branch: Callable[[HeadInputs], RoIBranch] | None = None  # makes a branch to add to the RoI head
    box_coder: BoxCoder | None = None  # for the RoI head, or for RetinaNet
    box_loss: BoxLoss | None = None  # for the RoI head, or for RetinaNet
    rpn_box_loss: BoxLoss | None = None
    sampler: Sampler | None = None  # for the proposal target layer
    matching: Matching | None = None  # computes the losses of the RPN, or of RetinaNet
    proposal_layer: ProposalStage | None = None
    anchor_target_layer: AnchorTargetStage | None = None
    proposal_target_layer: ProposalTargetStage | None = None
    detection_layer: DetectionStage | None = None

    def names(self) -> dict[str, str]:
        """Return the class or function name of each given part. A weights file stores them for messages."""
        given: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            key: getattr(part, "__name__", type(part).__name__)
            for key, part in given.items()
            if part is not None
        }

    def require(self, saved: Mapping[str, str], weights: object) -> None:
        """Raise a `UserError` if the `weights` need a part that is missing. `saved` is their `names()`."""
        missing = [key for key in saved if key not in TRAINING_ONLY and getattr(self, key, None) is None]
        if missing:
            wanted = ", ".join(f"{key}=<your {saved[key]}>" for key in missing)
            raise UserError(
                f"{weights} was trained with custom parts, whose code it does not hold. Open it from Python "
                f"with parts=frcnn.Parts({wanted})."
            )


def as_parts(parts: Parts | None) -> Parts:
    """Return the value of a `parts=` argument as `Parts`, or raise a `UserError` if it has another type."""
    if not isinstance(parts, Parts | None):
        raise UserError(f"parts= was given a {type(parts).__name__}. Pass frcnn.Parts(backbone=..., ...).")
    return parts or Parts()
