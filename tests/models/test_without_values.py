"""Fake and `meta` tensors have no values, so any wait of the host for the device would raise here."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from frcnn.models.build import build_detector
from frcnn.training.trainer import Trainer
from frcnn.utils.runtime import Runtime
from tests.helpers import RECIPE, random_batch, tiny_config

LAYOUTS = [
    [],
    ["model.fpn=false", "anchors.strides=[16]", "roi_head.kind=conv5", "anchor_target.border=0"],
    ["model.pretrained=true"],
    RECIPE,
    ["anchor_target.matching=free_anchor"],
    ["model.detector=retinanet", "model.fpn_top=conv", "anchors=retinanet"],
    ["model.detector=retinanet", "anchor_target.matching=free_anchor"],
]


def batch_with_a_crowd():
    batch = random_batch()
    return batch._replace(gt=batch.gt.replace(ignore_boxes=torch.zeros(2, 1, 4)))


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build of torch")
@pytest.mark.skipif(
    torch.__version__ < "2.10", reason="in this torch, slicing a fake tensor calls the driver"
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_passes_run_on_fake_cuda_tensors(layout):
    model, batch = build_detector(tiny_config(*layout), 3, load_pretrained=False), batch_with_a_crowd()

    def on_cuda(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")

    state = dict(model.state_dict())
    with FakeTensorMode(), torch.no_grad():
        model.load_state_dict(tree_map(on_cuda, state), assign=True)
        batch = tree_map(on_cuda, batch)
        terms = model(batch).terms
        detections = model.eval().detect(batch.images, batch.sizes)
        with pytest.raises(Exception, match="_local_scalar_dense"):
            sum(terms.values()).item()  # so this mode does catch a wait

    assert {loss.device.type for loss in terms.values()} == {"cuda"}
    assert detections.boxes.shape == (2, 100, 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_whole_step_runs_on_meta(layout):
    meta = torch.device("meta")
    config = tiny_config(*layout, "train.ema=0.9")
    trainer = Trainer(build_detector(config, 3, False), config, Runtime(meta, "fp32"), 10)
    reading = trainer.step([batch_with_a_crowd().to(meta)])
    assert {value.device for value in reading.values()} == {meta}
    assert all(p.grad.shape == p.shape for p in trainer.model.parameters() if p.requires_grad)
