"""Stages, box coders, overlap functions and branches as parts. test_extending.py has the other parts."""

from dataclasses import replace

import pytest
import torch

from frcnn import Parts, UserError
from frcnn.config import Config, load_config
from frcnn.models import build_stages
from frcnn.models.branch import RoIBranch
from frcnn.models.build import build_detector
from frcnn.models.losses import Losses
from frcnn.stages.anchor_bags import AnchorBagLayer
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.stages.detection import DetectionLayer
from frcnn.stages.nearest_anchors import NearestAnchorTargetLayer
from frcnn.stages.proposal import ProposalLayer
from frcnn.stages.proposal_target import ProposalTargetLayer
from frcnn.structures import boxes
from frcnn.structures.box_coder import DeltaCoder
from tests.helpers import TINY, random_batch

BATCH = random_batch()
STAGES = ["proposal_layer", "anchor_target_layer", "proposal_target_layer", "detection_layer"]
on_both_recipes = pytest.mark.parametrize("recipe", ["voc", "custom"])


def config_of(recipe, *overrides):
    return load_config(recipe, [*TINY, "detection.score_threshold=0.001", *overrides])


def run(config, **parts):
    """Return the losses and the detections of a seeded, untrained detector."""
    torch.manual_seed(0)
    model = build_detector(config, 3, parts=Parts(**parts))
    return model(BATCH), model.eval().detect(BATCH.images, BATCH.sizes)


def assert_same(first, second):
    results = ((losses.terms, losses.stats, found.tensors()) for losses, found in (first, second))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_stage_with_no_arguments_has_the_configs_defaults():
    built = [getattr(build_stages, f"build_{name}")(Config()) for name in STAGES]
    assert built == [ProposalLayer(), AnchorTargetLayer(), ProposalTargetLayer(), DetectionLayer()]
    assert build_stages.build_free_anchor_matching(Config()).bag_layer == AnchorBagLayer()


@on_both_recipes
def test_the_recipes_own_stages_give_the_same_result_as_parts_and_inside_plain_functions(recipe):
    config, called = config_of(recipe), set()
    stages = {name: getattr(build_stages, f"build_{name}")(config) for name in STAGES}

    def plain_function(name):
        return lambda *arguments, **options: called.add(name) or stages[name](*arguments, **options)

    expected = run(config)
    assert_same(run(config, **stages), expected)
    assert_same(run(config, **{name: plain_function(name) for name in STAGES}), expected)
    assert called == set(STAGES)


def test_the_nearest_layer_on_the_papers_recipe_is_the_same_as_setting_it_in_the_config():
    given = run(config_of("voc"), anchor_target_layer=NearestAnchorTargetLayer(nearest=4, samples=32))
    assert_same(given, run(config_of("voc", "anchor_target.matching=nearest", "anchor_target.nearest=4")))


def test_the_iou_layer_on_the_default_recipe_gets_the_papers_box_loss():
    given, _ = run(config_of("custom"), anchor_target_layer=AnchorTargetLayer(samples=32))
    configured, _ = run(config_of("custom", "anchor_target.matching=iou"))
    assert given.terms["rpn_box"] == configured.terms["rpn_box"] > 0


@on_both_recipes
def test_a_matching_and_an_rpn_box_loss_replace_the_configured_ones(recipe):
    def matching(dense, batch, num_objects):
        return Losses({"mine": dense.logits.mean()}, {}, {})

    terms = run(config_of(recipe), matching=matching)[0].terms
    assert list(terms) == ["rpn_mine", "roi_class", "roi_box"] and terms["rpn_mine"].requires_grad
    terms = run(config_of(recipe), rpn_box_loss=lambda regression: 0 * regression.deltas.sum(-1))[0].terms
    assert terms["rpn_box"] == 0 < terms["roi_box"]


@on_both_recipes
def test_a_box_coder_is_used_in_training_and_at_inference(recipe):
    given = run(config_of(recipe), box_coder=DeltaCoder((3, 3, 2, 2)))
    assert_same(given, run(config_of(recipe, "roi_head.box_weights=[3,3,2,2]")))


@pytest.mark.parametrize(("recipe", "box_term"), [("retinanet", "box"), ("free_anchor", "bags")])
def test_a_one_stage_detector_uses_the_box_coder_at_its_anchors(recipe, box_term):
    class FixedBox:
        def encode(self, boxes, references):
            return torch.full_like(boxes + references, 100)

        def decode(self, deltas, references):
            return torch.tensor([1.0, 2, 30, 40]).expand_as(deltas)

    losses, found = run(config_of(recipe), box_coder=FixedBox())
    assert losses.terms[box_term] > 300
    assert found.boxes[found.valid].unique(dim=0).tolist() == [[1, 2, 30, 40]]


def test_the_overlap_function_decides_the_matches_and_the_padding_never_matches():
    def always(a, b):
        return torch.ones_like(boxes.iou(a, b))

    batch, layers = random_batch(objects=(2, 0)), {"anchor_target_layer": AnchorTargetLayer(overlap=always)}
    layers["proposal_target_layer"] = ProposalTargetLayer(samples=16, overlap=always)
    stats = build_detector(config_of("custom"), 3, parts=Parts(**layers))(batch).stats
    assert stats["anchor_target"]["positive"].tolist() == [stats["anchor_target"]["anchors"][0], 0]
    assert stats["proposal_target"]["foreground"].tolist() == [stats["proposal_target"]["candidates"][0], 0]

    model = build_detector(config_of("free_anchor"), 3)
    model.matching = replace(model.matching, bag_layer=AnchorBagLayer(overlap=always))
    stats = model(batch).stats["anchor_target"]
    assert stats["on_an_object"].tolist() == [stats["anchors"][0], 0]


class ReversingBranch(RoIBranch):
    def __init__(self, inputs):
        super().__init__()

    def losses(self, features, rois, objects):
        self.rois, self.objects = rois, objects
        return {"mine": torch.tensor(7.0)}

    def predict(self, features, detections):
        return detections.replace(scores=1 - detections.scores, boxes=detections.boxes + 1000)


@on_both_recipes
@pytest.mark.parametrize("plain_function", [False, True])
def test_a_branch_learns_from_the_sampled_foreground_and_predicts_for_the_detections(recipe, plain_function):
    config, branch = config_of(recipe), ReversingBranch(None)
    layer = build_stages.build_proposal_target_layer(config)
    given = (lambda *arguments: layer(*arguments)) if plain_function else None
    losses, found = run(config, roi_branch=lambda _: branch, proposal_target_layer=given)
    usual_losses, usual = run(config)

    assert losses.terms == usual_losses.terms | {"mine": 7}
    valid = branch.objects.valid
    assert valid.shape[1] == valid.sum(1).max()  # a CPU skips the slots that are padding in every image
    assert valid.sum(1).tolist() == losses.stats["proposal_target"]["sampled_foreground"].tolist()
    assert boxes.paired_iou(branch.rois, branch.objects.boxes)[valid].min() >= 0.5
    for image, size in enumerate(BATCH.sizes.tolist()):
        expected = (1 - usual.scores[image, usual.valid[image]]).flip(0)
        assert torch.equal(found.scores[image, found.valid[image]], expected)
        assert found.boxes[image, 0].tolist() == size[::-1] * 2


@pytest.mark.parametrize(
    ("recipe", "parts", "message"),
    [
        ("retinanet", {"roi_branch": ReversingBranch}, "RetinaNet has no roi_branch"),
        ("retinanet", {"anchor_target_layer": NearestAnchorTargetLayer()}, "learns from all anchors"),
        ("free_anchor", {"anchor_target_layer": AnchorTargetLayer()}, "FreeAnchor cannot use"),
        ("voc", {"roi_branch": ReversingBranch, "roi_head": lambda _: torch.nn.Identity()}, "does not use"),
    ],
)
def test_a_part_that_the_detector_cannot_use_is_refused(recipe, parts, message):
    with pytest.raises(UserError, match=message):
        build_detector(config_of(recipe), 3, parts=Parts(**parts))
