"""An inf or a NaN anywhere in a detector must skip the training step, and must not crash inference."""

import math
from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from frcnn.models.build import build_detector
from frcnn.training.trainer import SKIPPED, Trainer
from frcnn.utils.runtime import Runtime
from tests.helpers import RECIPE, random_batch, tiny_config

ONE_STAGE, FREE = ["model.detector=retinanet", "retinanet.depth=1"], "anchor_target.matching=free_anchor"
DETECTORS = {
    "paper": [],
    "paper with a cascade and voting": ["roi_head.cascade=[0.6]", "detection.vote_iou=0.5"],
    "default recipe": RECIPE,
    "free anchor rpn": [FREE],
    "retinanet": ONE_STAGE,
    "free anchor retinanet": [*ONE_STAGE, FREE],
}
SOME, LAST = slice(None, None, 7), slice(-1, None)
HIDDEN = [
    "backbone",
    "fpn",
    "rpn_head.conv",
    "roi_head.trunk",
    "roi_head.classify_backbone",
    "towers.box_tower",
]
OUTPUTS = ["rpn_head.predict", "roi_head.classify", "roi_head.regress", "towers.classify", "towers.regress"]
# A single bad prediction must be noticed too, even if no loss reads it.
FAULTS = [
    *((name, SOME, value) for name in HIDDEN + OUTPUTS for value in (math.inf, math.nan)),
    *((name, LAST, -math.inf) for name in OUTPUTS),
]


@contextmanager
def spoiled(module, where, value):
    """Add `value` to the elements `where` of every output of `module`."""

    def spoil(tensor):
        fault = tensor.new_zeros(tensor.numel())
        fault[where] = value
        return tensor + fault.view(tensor.shape)

    with module.register_forward_hook(lambda _, __, output: tree_map_only(torch.Tensor, spoil, output)):
        yield


@pytest.mark.parametrize("detector", DETECTORS)
def test_the_step_is_skipped_and_inference_returns_only_finite_detections(detector):
    small = ["anchors.strides=[16,32]", "roi_head.pool_size=2", "detection.max_detections=10"]
    config = tiny_config(*DETECTORS[detector], *small, "detection.score_threshold=0.001")
    model, batch = build_detector(config, 3), random_batch(sizes=((32, 64), (30, 50)), canvas=(32, 64))
    trainer = Trainer(model, config, Runtime(torch.device("cpu"), "fp32"), 100)
    modules, before = dict(model.named_modules()), deepcopy(model.state_dict())

    for name, where, value in (fault for fault in FAULTS if fault[0] in modules):
        with spoiled(modules[name], where, value):
            assert trainer.step([batch])[SKIPPED] == 1, (name, where, value)
            found = model.eval().detect(batch.images, batch.sizes)
        model.train()
        assert found.boxes[found.valid].isfinite().all() and found.scores[found.valid].isfinite().all(), name
    assert trainer.steps_done >= 12
    assert all(torch.equal(tensor, before[key]) for key, tensor in model.state_dict().items())

    assert trainer.step([batch])[SKIPPED] == 0
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert not all(torch.equal(tensor, before[key]) for key, tensor in model.named_parameters())
