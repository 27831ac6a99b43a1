"""The proposal layer: from a prediction at every anchor to the few boxes worth a second look.

B images, N anchors, K candidates after the first top-k, P proposals.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from frcnn.anchors.grid import AnchorGrid
from frcnn.ops.nms import nms, sorted_nms
from frcnn.ops.top_k import top_k
from frcnn.stages.trace import Survivors
from frcnn.structures import boxes

ANCHOR_BOX_WEIGHTS = (1.0, 1.0, 1.0, 1.0)


class Proposals(NamedTuple):
    boxes: Tensor  # [B, P, 4] best first
    objectness: Tensor  # [B, P] from 0 to 1
    valid: Tensor  # [B, P]
    anchors: Tensor  # [B, P] the index of the anchor that each came from
    steps: dict[str, Survivors]  # what each step let through
    stats: dict[str, Tensor]  # counts for each image, [B]


@dataclass(frozen=True)
class ProposalLayer:
    """The fields are the keys of the config's `proposal` section."""

    pre_nms_train: int = 2000
    pre_nms_test: int = 1000
    min_size: float = 0.001
    nms_iou: float = 0.7
    post_nms_train: int = 2000
    post_nms_test: int = 1000
    from_padding: bool = False

    def __call__(
        self, logits: Tensor, deltas: Tensor, grid: AnchorGrid, image_sizes: Tensor, *, training: bool
    ) -> Proposals:
        """`logits` is `[B, N]` and `deltas` `[B, N, 4]`. No gradient flows through this stage."""
        pre_nms = self.pre_nms_train if training else self.pre_nms_test
        post_nms = self.post_nms_train if training else self.post_nms_test

        eligible = grid.over_image(image_sizes) | self.from_padding
        index, level, in_top_k = top_k_by_level(logits.detach(), eligible, grid, pre_nms)
        scores = logits.detach().gather(1, index).float()
        candidates = predicted_boxes(boxes.take(deltas, index), boxes.take(grid.boxes, index), image_sizes)
        large_enough = in_top_k & boxes.larger_than(candidates, self.min_size)
        if candidates.is_cuda:
            counts = [min(pre_nms, each.size) for each in grid.levels]
            survives_nms = sorted_nms(candidates, large_enough, counts, self.nms_iou)
        else:
            survives_nms = nms(candidates, scores, level, large_enough, self.nms_iou, post_nms)
        best, valid = top_k(scores, survives_nms, post_nms)
        proposals = boxes.take(candidates, best).masked_fill(~valid[..., None], 0)

        steps = {
            "pre_nms_top_k": Survivors(candidates, in_top_k),
            "min_size": Survivors(candidates, large_enough),
            "nms": Survivors(candidates, survives_nms),
            "post_nms_top_k": Survivors(proposals, valid),
        }
        stats = {"anchors": eligible.sum(1)} | {
            f"after_{name}": step.alive.sum(1) for name, step in steps.items()
        }
        return Proposals(
            proposals, scores.gather(1, best).sigmoid(), valid, index.gather(1, best), steps, stats
        )


def predicted_boxes(deltas: Tensor, anchors: Tensor, image_sizes: Tensor) -> Tensor:
    return boxes.clip(boxes.decode(deltas.detach(), anchors, ANCHOR_BOX_WEIGHTS), image_sizes)


def top_k_by_level(
    logits: Tensor, eligible: Tensor, grid: AnchorGrid, k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The index, level and validity of each level's best `k` anchors, all `[B, K]`."""
    indices, levels, valids = [], [], []
    for number, span in enumerate(grid.spans()):
        index, valid = top_k(logits[:, span], eligible[:, span], k)
        indices.append(index + span.start)
        levels.append(torch.full_like(index, number))
        valids.append(valid)
    return torch.cat(indices, 1), torch.cat(levels, 1), torch.cat(valids, 1)
