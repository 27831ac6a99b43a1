"""Tests that need a real GPU."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from frcnn.config import load_config
from frcnn.models.build import build_detector
from frcnn.ops.nms import nms
from frcnn.ops.roi_align import roi_align
from frcnn.ops.table import make_table
from frcnn.stages.sampling import random_keys
from frcnn.training.loop import train
from frcnn.training.trainer import COMPILED, TOTAL, Trainer
from frcnn.training.trial import with_task_targets
from frcnn.utils.runtime import choose_runtime
from tests.helpers import RECIPE, random_batch, random_boxes, settings, tiny_config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


def gpu_trainer(*overrides):
    torch.manual_seed(0)
    config = tiny_config("device=cuda", *overrides)
    return Trainer(build_detector(config, 3), config, choose_runtime(config), 100)


def gpu_batch(trainer, seed=0):
    batch = random_batch(seed)
    return batch._replace(gt=with_task_targets(batch.gt, trainer.config.task)).to(CUDA)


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
    model, batch = build_detector(tiny_config(), 3), random_batch()
    expected, got = model(batch).terms, model.to(CUDA)(batch.to(CUDA)).terms
    for name in ("rpn_objectness", "rpn_box"):
        torch.testing.assert_close(got[name].cpu(), expected[name], rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_learns(precision, trained, tmp_path):
    config = load_config(trained.config, ["device=cuda", f"precision={precision}", "data.workers=2"])
    assert json.loads(train(config, tmp_path / "run").metrics.read_text())["ap50"] > 0.5


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["model.detector=retinanet", "task=boxes", "task=masks", "task=rotated"])
@pytest.mark.parametrize("matching", ["iou", "free_anchor"])
def test_a_step_never_waits_for_the_gpu(precision, kind, matching):
    trainer = gpu_trainer(
        f"precision={precision}", "train.ema=0.9", kind, f"anchor_target.matching={matching}"
    )
    batch = gpu_batch(trainer)
    for _ in range(3):
        trainer.step([batch])
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = trainer.step([batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss/total"].isfinite()


@pytest.mark.parametrize("counts", [[1], [64, 65, 3], [2000, 700], [9000]])
def test_the_nms_kernels_keep_what_torchvision_keeps(counts):
    from frcnn.ops.nms_kernels import sorted_nms

    rng = np.random.default_rng(0)
    boxes = torch.stack([random_boxes(rng, sum(counts), 200, 300) for _ in range(3)])
    valid = torch.rand(boxes.shape[:2]) < 0.9
    groups = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).expand_as(valid)
    expected = nms(boxes, -torch.arange(sum(counts)).expand_as(valid), groups, valid, 0.6001)
    assert torch.equal(sorted_nms(boxes.cuda(), valid.cuda(), counts, 0.6001).cpu(), expected)


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize(
    ("graphs", "accumulate", "recipe"),
    [
        (False, 1, []),
        (True, 2, [*RECIPE, "train.optimizer=muon"]),
        (False, 1, [*RECIPE, "task=masks"]),
        (False, 1, [*RECIPE, "task=rotated"]),
    ],
)
def test_compiled_steps_give_the_uncompiled_losses_and_gradients(graphs, accumulate, recipe):
    torch.compiler.reset()
    options = ["model.backbone=test_convnext", f"train.accumulate={accumulate}", "train.lr=1e-9", *recipe]
    compiled = gpu_trainer(*options, "train.compile=true", f"train.cuda_graphs={graphs}")
    plain = gpu_trainer(*options)
    for step in range(6):  # a CUDA graph is replayed from its third call on
        batches = [gpu_batch(plain, step + 100 * i) for i in range(accumulate)]
        found, expected = compiled.step(batches), plain.step(batches)
        assert found[COMPILED] == 1
        torch.testing.assert_close(found[TOTAL], expected[TOTAL], rtol=0.02, atol=0)
        one, other = (torch.cat([p.grad.flatten() for p in each.parameters]) for each in (compiled, plain))
        assert (one - other).norm() < 0.1 * other.norm()  # rounding may change which RoIs are sampled
