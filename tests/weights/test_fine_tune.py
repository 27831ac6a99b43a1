import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import frcnn
from frcnn.config import load_config
from frcnn.models.build import build_detector
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.weights.fine_tune import inherit, start_from
from tests.helpers import random_batch, scenes, tiny_config, write, write_devkit


def test_rows_follow_class_names_and_anchor_shapes_and_the_rest_is_listed(trained):
    config = load_config(
        trained.config, ["anchors.strides=[4,8,16]", "anchors.sizes=[20,30,60]", "anchors.ratios=[2,3]"]
    )
    model, saved = build_detector(config, 2), load_file(trained.weights)
    initial = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    note = start_from(trained.weights, model, config, ["purple", "red"])  # the run has blue, green and red

    got = model.state_dict()
    for layer, new, old, fresh in [
        ("roi_head.classify", [0, 2], [0, 3], [1]),
        ("roi_head.regress", range(4, 8), range(8, 12), range(4)),
        ("rpn_head.predict", range(5), range(10, 15), range(5, 10)),
    ]:
        for key in (f"{layer}.weight", f"{layer}.bias"):
            assert torch.equal(got[key][list(new)], saved.pop(key)[list(old)])
            assert torch.equal(got[key][list(fresh)], initial[key][list(fresh)])
    assert all(torch.equal(got[key], tensor) for key, tensor in saved.items())
    assert note.endswith("the classes purple; the outputs for 1 anchor shapes; fpn.output.16.")


def test_a_run_that_starts_from_a_trained_one_is_good_at_once(trained, tmp_path):
    overrides = [f"train.init_from={trained.path}", "train.steps=1", "train.lr=1e-9"]
    run = train(load_config(trained.config, overrides), tmp_path)
    assert json.loads(run.metrics.read_text())["ap50"] > 0.7
    assert "All weights were kept" in run.log.read_text()


def test_fine_tuning_reports_the_scores_before_and_after_and_the_classes_it_loses(trained, tmp_path):
    def renamed(made, names):
        return {
            image: (size, [(names[kind], box) for kind, box in objects if kind in names])
            for image, (size, objects) in made.items()
        }

    learnt = renamed(scenes(4, seed=5, prefix="a"), {"red": "red", "green": "green"})
    write_devkit(tmp_path / "data", train=learnt, val=renamed(scenes(3, seed=6), {"red": "red"}))
    data = [f"data.root={tmp_path / 'data'}", "data.train=train", "data.val=val"]
    before = frcnn.evaluate(trained.path, *data, out=tmp_path / "eval")
    config = load_config(trained.config, [*data, f"train.init_from={trained.path}", "train.steps=2"])
    run = train(config, tmp_path / "run")

    said, after = run.log.read_text(), json.loads(run.metrics.read_text())
    assert before["ap50"] > 0.5
    assert f"AP50 {before['ap50']:.3f} before fine-tuning, and AP {after['ap']:.3f}" in said
    assert "the new data does not have them: blue." in said
    assert "no scored image holds them: green." in said


def test_another_backbone_is_refused(trained, tmp_path):
    config = load_config(trained.config, [f"train.init_from={trained.path}", "model.backbone=test_convnext"])
    with pytest.raises(UserError, match=r"Set model\.backbone=test_resnet"):
        train(config, tmp_path)


def test_a_shared_box_starts_from_a_known_classs_and_serves_every_class(trained):
    config = load_config(trained.config, ["roi_head.shared_box=true"])
    model = build_detector(config, 2).eval()
    start_from(trained.weights, model, config, ["purple", "red"])
    assert torch.equal(
        model.roi_head.regress.weight, load_file(trained.weights)["roi_head.regress.weight"][8:]
    )
    batch = random_batch()
    boxes = model.trace(batch.images, batch.sizes).filtered.candidates.boxes
    assert torch.equal(boxes[:, 0::2], boxes[:, 1::2])


def test_the_shipped_config_takes_the_runs_architecture_and_resumes_without_it(trained, devkit, tmp_path):
    source = shutil.copy(trained.weights, tmp_path / "earlier.safetensors")
    overrides = [
        f"train.init_from={source}",
        "train.steps=2",
        "train.lr=1e-9",
        "device=cpu",
        "data.workers=0",
    ]
    overrides += ["precision=fp32", "proposal_target.samples=16", "proposal.post_nms_test=40"]
    config = load_config(devkit / "VOC2007", overrides)
    run = train(config, tmp_path / "run")
    assert "All weights were kept" in run.log.read_text()
    assert json.loads(run.metrics.read_text())["ap50"] > 0.7

    source.unlink()
    run.metrics.unlink()
    assert "Resuming after step 2" in train(config, run.path, resume=True).log.read_text()


def test_the_users_own_settings_win_over_inherited_ones(tmp_path):
    source = tiny_config("anchors=yolov3", "rpn.channels=8", "roi_head.pool_size=5")
    mine = write(tmp_path / "mine.yaml", "base: custom\nroi_head: {hidden: 64}")
    config = inherit(load_config(mine, ["rpn.channels=24"]), source)
    assert (config.roi_head.hidden, config.rpn.channels, config.roi_head.pool_size) == (64, 24, 5)
    assert config.anchors.model_dump() == source.anchors.model_dump()
    assert inherit(load_config("custom", ["anchors=auto"]), source).anchors.auto
    assert inherit(load_config("custom", ["anchors.ratios=[3]"]), source).anchors.shapes is None


def test_a_detector_is_inherited_with_its_matching_unless_the_config_names_another():
    one_stage = load_config("free_anchor", ["model.backbone=test_resnet"])
    config = inherit(load_config("custom"), one_stage)
    assert (config.model.detector, config.matches_freely) == ("retinanet", True)
    config = inherit(load_config("retinanet"), tiny_config())
    assert (config.model.detector, config.model.backbone) == ("retinanet", "test_resnet")
    assert config.anchors.strides == (8, 16, 32, 64, 128)


def test_a_run_keeps_its_matching_under_the_default_recipe():
    assert (
        inherit(load_config("custom"), load_config("voc")).anchor_target == load_config("voc").anchor_target
    )
    assert inherit(load_config("voc"), load_config("custom")).anchor_target.matching == "nearest"
