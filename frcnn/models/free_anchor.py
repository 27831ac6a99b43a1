"""FreeAnchor's loss (Zhang et al., 2019), which can train RetinaNet or the RPN.

The first term wants at least one anchor in each object's bag to have both a high score and an accurate box.
The second term lowers the score of every anchor whose predicted box is not on an object. Both are computed
with float32 logarithms, because the likelihoods themselves underflow.

Shapes: B images, G objects, N anchors, M anchors in a bag, K classes.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.models.losses import Losses
from frcnn.models.matching import Dense
from frcnn.stages.anchor_bags import AnchorBagLayer, Bags
from frcnn.structures import boxes
from frcnn.structures.batch import Batch, constant

EMPTY = -1e30  # stands for log(0), because -inf would give an empty bag a NaN gradient


@dataclass(frozen=True)
class FreeAnchorMatching:
    """Computes FreeAnchor's two loss terms. The config's `free_anchor` section describes the fields."""

    bag_layer: AnchorBagLayer
    alpha: float
    gamma: float
    box_loss_weight: float
    box_beta: float

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        targets = self.bag_layer(
            dense.grid, dense.deltas, batch.gt, batch.sizes, num_classes=dense.logits.shape[-1]
        )
        bags = targets.bags
        in_bags = _mean_max_loss(self.member_log_odds(dense, bags), bags.valid)
        background = _background_loss(dense.logits.float(), targets.on_object, self.gamma)
        background = background * targets.counted[..., None]
        terms = {
            "bags": self.alpha * in_bags.sum() / num_objects,
            "background": (1 - self.alpha) * background.sum() / (self.bag_layer.bag_size * num_objects),
        }
        gt_matched = {"overlapped_by_its_bag": bags.ious[..., 0] > 0}
        return Losses(terms, {"anchor_target": targets.stats}, gt_matched)

    def member_log_odds(self, dense: Dense, bags: Bags) -> Tensor:
        """Return log(x / (1 - x)) for each anchor in the bags, `[B, G, M]`.

        An anchor's likelihood x is sigmoid(logit) · exp(-box error).
        """
        own_class = bags.indices * dense.logits.shape[-1] + bags.labels[..., None]
        logits = dense.logits.flatten(1).gather(1, own_class.flatten(1)).view_as(own_class).float()
        deltas = boxes.take(dense.deltas, bags.indices.flatten(1)).view_as(bags.deltas)
        weighted = deltas * constant(self.bag_layer.box_weights, deltas.device, torch.float32)
        error = F.smooth_l1_loss(weighted, bags.deltas, beta=self.box_beta, reduction="none").sum(-1)
        error = (self.box_loss_weight * error).clamp(min=1e-20)
        # x / (1 - x) = exp(-error) / (exp(-logit) + 1 - exp(-error))
        log_odds = -error - torch.logaddexp(-logits, (-torch.expm1(-error)).log())
        return log_odds.masked_fill(~bags.valid, EMPTY)


def _mean_max_loss(log_odds: Tensor, valid: Tensor) -> Tensor:
    """Return each bag's loss `[B, G]`, which is -log of the mean-max of its likelihoods x.

    The mean-max is the mean of x weighted by 1 / (1 - x), so it approaches the maximum as one x approaches 1.
    For n anchors whose odds add up to S, it equals S / (S + n).
    """
    members = valid.sum(-1)
    loss = F.softplus(members.clamp(min=1).log() - log_odds.logsumexp(-1))
    return loss.masked_fill(members == 0, 0)


def _background_loss(logits: Tensor, on_object: Tensor, gamma: float) -> Tensor:
    """Return the focal loss -p^γ log(1 - p), `[B, N, K]`, where p = sigmoid(logit) · (1 - on_object)."""
    # 1 - p = (1 + on_object · exp(logit)) / (1 + exp(logit))
    surprise = F.softplus(logits) - F.softplus(logits + on_object.log())
    return (gamma * F.logsigmoid(logits)).exp() * (1 - on_object) ** gamma * surprise
