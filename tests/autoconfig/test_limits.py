"""The limits and FreeAnchor's bag size, as fitted to the data."""

import pytest

from frcnn.autoconfig.choices import with_choices
from frcnn.autoconfig.limits import count_choices, with_limits_for
from frcnn.config import load_config
from tests.helpers import record, settings

CROWDED = [record([[0, 0, 1, 1]] * 434)]


def test_default_limits_rise_only_for_crowded_images():
    raised, note = with_limits_for(settings(), CROWDED)
    assert (raised.detection.max_detections, raised.proposal.post_nms_test) == (700, 3000)
    assert "detection.max_detections=700" in note
    assert with_limits_for(settings(), [record([[0, 0, 1, 1]] * 60)]) == (settings(), "")


@pytest.mark.parametrize("name", ["custom", "custom_small", "custom_coco"])
@pytest.mark.parametrize("auto", ["true", "false"])
@pytest.mark.parametrize("weight", [0, 0.3])
def test_the_default_recipes_proposals_rise_unless_the_user_set_them(name, auto, weight):
    overrides = [f"auto={auto}", f"detection.objectness_weight={weight}", "proposal.post_nms_train=50"]
    proposal = with_limits_for(load_config(name, overrides), CROWDED)[0].proposal
    assert (proposal.pre_nms_train, proposal.post_nms_test, proposal.post_nms_train) == (3500, 3000, 50)


@pytest.mark.parametrize("name", ["voc", "coco", "voc_vgg16"])
@pytest.mark.parametrize("weight", [0, 0.3])
def test_a_published_recipe_keeps_its_limits_and_warns(name, weight):
    standard = load_config(name, [f"detection.objectness_weight={weight}"])
    kept, note = with_limits_for(standard, CROWDED)
    assert kept.model_dump() == standard.model_dump()
    assert "some must be missed" in note


def test_bags_shrink_for_small_objects_unless_their_size_is_stated():
    def size(side, *overrides):
        records = [record([[100, 100, 100 + side, 100 + side]], size=(256, 256))]
        anchors = ["anchors.strides=[4]", f"anchors.sizes=[{side}]", "anchors.ratios=[1]"]
        config = settings("anchor_target.matching=free_anchor", "input.short_side=256", *anchors, *overrides)
        return with_choices(config, count_choices(config, records)).free_anchor.bag_size

    # A 16 px anchor has IoU 0.6 one cell away from its object, 0.39 diagonally, and 0.33 two cells away.
    assert (size(16), size(96), size(16, "free_anchor.bag_size=50")) == (5, 50, 50)
