import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from frcnn.config import load_config
from frcnn.inference.engine import detect_records
from frcnn.inference.trained import open_run
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from frcnn.weights.file import read_info
from tests.drawn_shapes import write_mask_dataset
from tests.helpers import ROOT, TINY, scenes, tiny_config, write, write_voc


def test_training_learns_to_detect_in_unseen_images(trained):
    assert json.loads(trained.metrics.read_text())["ap50"] > 0.7


def test_tensorboard_has_the_losses_the_stages_and_the_validations(trained):
    events = EventAccumulator(str(trained.path)).Reload()
    terms = [events.Scalars(f"loss/{name}") for name in ("rpn_objectness", "rpn_box", "roi_class", "roi_box")]
    total = events.Scalars("loss/total")
    assert total[-1].value == pytest.approx(sum(term[-1].value for term in terms))
    assert total[-1].value < total[0].value
    tags = events.Tags()
    assert {"train/lr", "train/images_per_second", "proposal/after_nms"} <= set(tags["scalars"])
    assert {"anchor_target/sampled_positive", "proposal_target/sampled_foreground"} <= set(tags["scalars"])
    assert tags["images"] == ["batches/1", "batches/2", "batches/3", "predictions/1"]
    scores = events.Scalars("val/ap")
    assert [each.step for each in scores] == [120, 240]
    assert scores[-1].value == pytest.approx(json.loads(trained.metrics.read_text())["ap"])


def test_the_weights_carry_their_config_and_classes(trained):
    info = read_info(trained.weights)
    assert info.config == load_config(trained.config)
    assert (info.classes, info.category_ids, info.step) == (["blue", "green", "red"], [1, 2, 3], 240)


def test_foreign_damaged_and_newer_weights_are_refused(tmp_path):
    save_file({"x": torch.zeros(1)}, tmp_path / "foreign", {"a": "b"})
    save_file({"x": torch.zeros(1)}, tmp_path / "newer", {"format_version": "999", "classes": "[]"})
    write(tmp_path / "damaged", "no")
    for name, message in {
        "foreign": "not written by frcnn",
        "newer": "Upgrade",
        "damaged": "is damaged",
    }.items():
        with pytest.raises(UserError, match=message):
            read_info(tmp_path / name)


def test_an_images_result_does_not_depend_on_its_batch(trained):
    def results(batch_size):
        _, engine, dataset = open_run(trained.path, [f"eval.batch_size={batch_size}"], silent)
        return detect_records(engine, dataset.splits["val"].records)

    for alone, together in zip(results(1), results(8), strict=True):
        for name, column in alone.columns().items():
            np.testing.assert_allclose(together.columns()[name], column, atol=1e-3)


def test_a_runs_config_repeats_it_exactly_with_or_without_validations(devkit, tmp_path):
    config = tiny_config(f"data.root={devkit / 'VOC2007'}", "train.steps=8", "eval.every=1")
    first = train(config, tmp_path / "first")
    again = train(load_config(first.config, ["eval.every=0", "data.workers=1"]), tmp_path / "again")
    torch.testing.assert_close(load_file(again.weights), load_file(first.weights), atol=0, rtol=0)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_every_shipped_config_takes_steps(path, devkit, tmp_path):
    backbone = "vgg11" if "vgg" in path.name else "test_resnet"
    data = [f"data.root={devkit}"]
    if not path.name.startswith("voc") or path.stem == "voc_cpu":
        data += ["data.train=VOC2007/trainval", "data.val=VOC2007/test"]
    if path.stem == "coco_masks":
        write_mask_dataset(tmp_path / "masks", val=5)
        data = [f"data.root={tmp_path / 'masks'}", "data.train=null", "data.val=null", "mask_head.channels=8"]
    offline = [f"model.backbone={backbone}", "train.init_from=null", "model.norm_eps=null"]
    offline += ["model.frozen_stages=null"] * (path.stem == "voc_cpu")
    config = load_config(path, [*TINY, *data, *offline, "train.steps=2"])
    run = train(config, tmp_path / "run")
    assert "step 2/2" in run.log.read_text()
    assert json.loads(run.metrics.read_text())["images"] == 5
    run.weights.unlink()  # VGG's are half a gigabyte


def test_the_held_out_images_are_recorded_and_stay_the_same_when_the_dataset_grows(tmp_path):
    write_voc(tmp_path / "data", tmp_path / "data", scenes(10))
    run = train(tiny_config(f"data.root={tmp_path / 'data'}", "train.steps=1"), tmp_path / "run")
    held_out = set(json.loads(run.holdout.read_text()))
    assert len(held_out) == 2
    assert "held out" in run.log.read_text()
    write_voc(tmp_path / "data", tmp_path / "data", scenes(30, prefix="new"))
    write_voc(tmp_path / "other", tmp_path / "other", scenes(10, seed=9))

    def scored(*overrides):
        return {each.id for each in open_run(run.path, overrides, silent).dataset.splits["val"].records}

    assert scored() == held_out
    assert scored(f"data.root={tmp_path / 'other'}") == set(scenes(10)), "the same names, but other pictures"
