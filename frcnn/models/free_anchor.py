"""FreeAnchor's loss (Zhang et al., 2019), for a one-stage head and for the RPN alike.

Each object asks that some anchor of its bag both scores it and boxes it well. Every other score is pushed
down, unless its box is on an object. All is in float32 and in logs: the likelihoods themselves underflow.

B images, G objects, N anchors, M anchors in a bag, K classes.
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

EMPTY = -1e30  # the log of nothing; -inf would make NaN of an empty bag's gradient


@dataclass(frozen=True)
class FreeAnchorMatching:
    """The fields are the keys of the config's `free_anchor` section."""

    bag_layer: AnchorBagLayer
    alpha: float = 0.5
    gamma: float = 2.0
    box_loss_weight: float = 0.75
    box_beta: float = 0.11

    def __call__(self, dense: Dense, batch: Batch, num_objects: Tensor) -> Losses:
        bags, on_object, counted, stats = self.bag_layer(
            dense.grid, dense.deltas, batch.gt, batch.sizes, num_classes=dense.logits.shape[-1]
        )
        in_bags = _mean_max_loss(self.member_log_odds(dense, bags), bags.valid)
        background = _background_loss(dense.logits.float(), on_object, self.gamma) * counted[..., None]
        terms = {
            "bags": self.alpha * in_bags.sum() / num_objects,
            "background": (1 - self.alpha) * background.sum() / (self.bag_layer.bag_size * num_objects),
        }
        return Losses(terms, {"anchor_target": stats}, {"overlapped_by_its_bag": bags.ious[..., 0] > 0})

    def member_log_odds(self, dense: Dense, bags: Bags) -> Tensor:
        """`[B, G, M]`: log(x / (1 - x)) of each member's likelihood x = sigmoid(logit) · exp(-box error)."""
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
    """`[B, G]`: -log of the mean of x weighted by 1 / (1 - x), which nears the maximum as a member nears 1.

    For n members whose odds add up to S, that mean is S / (S + n).
    """
    members = valid.sum(-1)
    loss = F.softplus(members.clamp(min=1).log() - log_odds.logsumexp(-1))
    return loss.masked_fill(members == 0, 0)


def _background_loss(logits: Tensor, on_object: Tensor, gamma: float) -> Tensor:
    """`[B, N, K]`: the focal loss -p^γ log(1 - p) of p = sigmoid(logit) · (1 - on_object)."""
    # 1 - p = (1 + on_object · exp(logit)) / (1 + exp(logit))
    surprise = F.softplus(logits) - F.softplus(logits + on_object.log())
    return (gamma * F.logsigmoid(logits)).exp() * (1 - on_object) ** gamma * surprise
