import pytest
import torch
from torch import nn

from frcnn.anchors.grid import grid_for_image
from frcnn.config.anchors import Anchors
from frcnn.models.build import build_detector
from frcnn.models.fast_conv import use_fast_convs
from frcnn.stages.proposal import ALWAYS_LIKELY, ProposalLayer
from tests.helpers import RECIPE, random_batch, tiny_config


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_the_fast_layers_give_pytorchs_values_at_inference(layout):
    convs = nn.Conv2d(64, 64, 3, padding=1), nn.Conv2d(64, 64, 7, padding=3, groups=64), nn.Conv2d(64, 5, 1)
    layers = nn.Sequential(*convs, nn.Linear(31, 9), nn.Linear(9, 2, bias=False)).eval()
    x = torch.randn(2, 64, 20, 31).to(memory_format=layout)
    expected = layers(x)
    use_fast_convs(layers)
    with torch.no_grad():
        torch.testing.assert_close(layers(x), expected)


def test_min_objectness_drops_unlikely_boxes_but_spares_the_best_and_leaves_training_alone():
    grid = grid_for_image(Anchors(strides=[4], sizes=[3], ratios=[1]), 128, 128)  # no two anchors overlap
    objectness = torch.stack([torch.linspace(0.001, 0.999, 1024), torch.linspace(0.001, 0.1, 1024)])
    layer = ProposalLayer(min_objectness=0.5, pre_nms_test=2000, post_nms_test=2000)
    arguments = objectness.logit(), torch.zeros(2, 1024, 4), grid, torch.full((2, 2), 128)
    got = layer(*arguments, training=False)
    assert got.valid.sum(1).tolist() == [512, ALWAYS_LIKELY] and got.boxes.shape[1] == 512
    assert got.steps["min_objectness"].alive.sum(1).tolist() == [512, ALWAYS_LIKELY]
    assert got.anchors[1, ALWAYS_LIKELY - 1] == 1024 - ALWAYS_LIKELY
    assert layer(*arguments, training=True).valid.sum(1).tolist() == [1024, 1024]


def test_a_lower_score_threshold_also_lowers_the_cascades_filter():
    config = tiny_config(*RECIPE, "roi_head.cascade_min_score=0.05", "detection.score_threshold=0.001")
    assert build_detector(config, 3).roi_head.min_score == 0.001


def test_the_rois_that_go_on_to_the_second_pass_get_the_results_that_they_had_without_the_filter():
    model, batch = build_detector(tiny_config(*RECIPE), 3).eval(), random_batch()
    everything = model.trace(batch.images, batch.sizes).filtered.candidates
    model.roi_head.min_score = float(everything.scores.unflatten(1, (-1, 3)).amax(-1).median())
    trace = model.trace(batch.images, batch.sizes)
    passed, proposed = (trace.steps[name].alive.sum() for name in ("cascade_min_score", "post_nms_top_k"))
    assert 0 < passed < proposed
    for some, every in zip(trace.filtered.candidates.unstack(), everything.unstack(), strict=True):
        some, every = (
            torch.cat([torch.tensor(each.boxes), torch.tensor(each.scores[:, None])], 1)
            for each in (some, every)
        )
        assert ((some[:, None] - every).abs().amax(-1).amin(-1) < 1e-3).all()
