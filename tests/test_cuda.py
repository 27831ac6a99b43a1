"""What only a real GPU can show."""

import json

import pytest
import torch

from frcnn.config import load_config
from frcnn.models.build import build_detector
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import make_table
from frcnn.runtime import choose_runtime
from frcnn.stages.sampling import random_keys
from frcnn.training.loop import train
from frcnn.training.trainer import Trainer
from tests.helpers import random_batch, settings, tiny_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


def test_auto_takes_the_gpu():
    assert choose_runtime(settings()).device.type == "cuda"


def test_the_random_keys_are_the_cpus():
    seeds, counters = torch.tensor([1, 2**32 - 1]), torch.arange(1000).expand(2, -1)
    assert torch.equal(random_keys(seeds.cuda(), counters.cuda()).cpu(), random_keys(seeds, counters))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1), (torch.float16, 0.02)]
)
def test_roi_align_agrees_with_the_cpu(dtype, tolerance):
    features, rois = torch.randn(2, 8, 8, 12), random_batch().gt.boxes

    def pooled_and_gradient(device, dtype):
        maps = features.to(device, dtype).detach().requires_grad_()
        pooled = roi_align(make_table({8: maps}), rois.to(device), [8], 7, 2, True)
        return [each.float().cpu() for each in (pooled, *torch.autograd.grad(pooled.sum(), maps))]

    expected = pooled_and_gradient("cpu", torch.float32)
    torch.testing.assert_close(pooled_and_gradient(CUDA, dtype), expected, atol=tolerance, rtol=tolerance)


def test_the_rpn_losses_agree_with_the_cpu():
    model, batch = FasterRCNN(tiny_config(), 3), random_batch()
    expected, got = model(batch).terms, model.to(CUDA)(batch.to(CUDA)).terms
    for name in ("rpn_objectness", "rpn_box"):
        torch.testing.assert_close(got[name].cpu(), expected[name], rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_learns(precision, trained, tmp_path):
    config = load_config(trained.config, ["device=cuda", f"precision={precision}", "data.workers=2"])
    assert json.loads(train(config, tmp_path / "run").metrics.read_text())["ap50"] > 0.5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("detector", ["faster_rcnn", "retinanet"])
@pytest.mark.parametrize("matching", ["iou", "free_anchor"])
def test_a_step_waits_for_the_gpu_in_nms_alone(precision, detector, matching, monkeypatch):
    kind = [f"model.detector={detector}", f"anchor_target.matching={matching}"]
    config = tiny_config("device=cuda", f"precision={precision}", "train.ema=0.9", *kind)
    trainer, batch = (
        Trainer(build_detector(config, 3), config, choose_runtime(config), 10),
        random_batch().to(CUDA),
    )
    trainer.step([batch])
    monkeypatch.setattr("frcnn.ops.nms.suppress", lambda boxes, scores, groups, valid, *_: valid.clone())
    torch.cuda.set_sync_debug_mode("error")
    try:
        reading = trainer.step([batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reading["loss/total"].isfinite()
