"""The proposal layer: it turns the RPN's prediction at every anchor into the proposals for the RoI head.

Shapes: B images, N anchors, K candidates after the first top-k, P proposals.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.config.stages import Proposal
from frcnn.ops.nms import nms, sorted_nms
from frcnn.ops.top_k import top_k, top_k_in_spans, trimmed
from frcnn.stages.trace import Survivors
from frcnn.structures import boxes
from frcnn.structures.box_coder import ANCHOR_CODER, BoxCoder

DEFAULT = Proposal()
ALWAYS_LIKELY = 300  # `min_objectness` always keeps this many boxes, as a new RPN gives only low scores


class Proposals(NamedTuple):
    """The result of the proposal layer."""

    boxes: Tensor  # [B, P, 4] best first
    objectness: Tensor  # [B, P] from 0 to 1
    valid: Tensor  # [B, P]
    anchors: Tensor  # [B, P] the index of the anchor that each proposal came from
    steps: dict[str, Survivors]  # the boxes that passed each filter
    stats: dict[str, Tensor]  # counts for each image, [B]

    def take(self, index: Tensor, valid: Tensor) -> Self:
        """Return the proposals at `index` `[B, K]`, of which those in `valid` are not padding."""
        objectness, anchors = self.objectness.gather(1, index), self.anchors.gather(1, index)
        return self._replace(
            boxes=boxes.take(self.boxes, index), objectness=objectness, valid=valid, anchors=anchors
        )


class ProposalStage(Protocol):
    """Any function that is called as `ProposalLayer` is."""

    def __call__(
        self, logits: Tensor, deltas: Tensor, grid: AnchorGrid, image_sizes: Tensor, /, *, training: bool
    ) -> Proposals: ...


@dataclass(frozen=True)
class ProposalLayer:
    """Keeps the best-scoring boxes after NMS. The config's `proposal` section describes the fields."""

    pre_nms_train: int = DEFAULT.pre_nms_train
    pre_nms_test: int = DEFAULT.pre_nms_test
    min_size: float = DEFAULT.min_size
    nms_iou: float = DEFAULT.nms_iou
    post_nms_train: int = DEFAULT.post_nms_train
    post_nms_test: int = DEFAULT.post_nms_test
    from_padding: bool = DEFAULT.from_padding
    box_coder: BoxCoder = ANCHOR_CODER
    min_objectness: float = DEFAULT.min_objectness

    def __call__(
        self, logits: Tensor, deltas: Tensor, grid: AnchorGrid, image_sizes: Tensor, *, training: bool
    ) -> Proposals:
        """Return the proposals for the RPN's `logits` `[B, N]` and `deltas` `[B, N, 4]`, with no gradient."""
        pre_nms = self.pre_nms_train if training else self.pre_nms_test
        post_nms = self.post_nms_train if training else self.post_nms_test

        # Take the best anchors of each pyramid level, move them, and drop the boxes that are too small.
        eligible = grid.over_image(image_sizes) | self.from_padding
        index, in_top_k = top_k_in_spans(logits.detach(), eligible, pre_nms, grid.spans())
        scores = logits.detach().gather(1, index).float()
        anchors = boxes.take(grid.boxes, index)
        candidates = predicted_boxes(boxes.take(deltas, index), anchors, image_sizes, self.box_coder)
        large_enough = in_top_k & boxes.larger_than(candidates, self.min_size)
        steps = {
            "pre_nms_top_k": Survivors(candidates, in_top_k),
            "min_size": Survivors(candidates, large_enough),
        }

        # At inference, drop the unlikely boxes too, so that an image with few objects takes little work.
        likely = large_enough
        if self.min_objectness and not training:
            last_exempt = scores.gather(1, top_k(scores, likely, ALWAYS_LIKELY)[0][:, -1:])
            min_logit = math.log(self.min_objectness / (1 - self.min_objectness))
            is_few = likely.sum(1, keepdim=True) <= ALWAYS_LIKELY
            likely = likely & ((scores > min_logit) | (scores >= last_exempt) | is_few)
            steps["min_objectness"] = Survivors(candidates, likely)

        # Run NMS within each level, and keep the best survivors of all levels.
        if candidates.is_cuda:
            counts = [min(pre_nms, each.size) for each in grid.levels]
            survives_nms = sorted_nms(candidates, likely, counts, self.nms_iou)
        else:
            level = grid.level_of(index)
            survives_nms = nms(candidates, scores, level, likely, self.nms_iou, post_nms)
        best, valid = top_k(scores, survives_nms, post_nms)
        if "min_objectness" in steps:
            best, valid = trimmed(best, valid)
        proposals = boxes.take(candidates, best).masked_fill(~valid[..., None], 0)

        steps |= {"nms": Survivors(candidates, survives_nms), "post_nms_top_k": Survivors(proposals, valid)}
        stats = {"anchors": eligible.sum(1)} | {
            f"after_{name}": step.alive.sum(1) for name, step in steps.items()
        }
        return Proposals(
            proposals, scores.gather(1, best).sigmoid(), valid, index.gather(1, best), steps, stats
        )


def predicted_boxes(deltas: Tensor, anchors: Tensor, image_sizes: Tensor, box_coder: BoxCoder) -> Tensor:
    """Return the anchors moved by their `deltas` and clipped to the image, without a gradient."""
    return boxes.clip(box_coder.decode(deltas.detach(), anchors), image_sizes)
