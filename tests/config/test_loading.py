import re

import pytest

from frcnn.config import Config, load_config, override_config, with_settings
from frcnn.config.other_frameworks import DETECTRON2, ULTRALYTICS
from frcnn.config.validation import config_keys, flatten
from frcnn.utils.errors import UserError
from scripts import config_reference
from tests.helpers import ROOT, saved_and_read, settings, write

CLEAN = (
    "seed: 10\ndata:\n  root: my data/café\n  train: 007\ntrain:\n  lr: 0.001\nanchors:\n  ratios: [1, 2]\n"
)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'.001'"),
        CLEAN.replace("10", "010"),
        CLEAN.replace("data/", "data\\"),
        CLEAN.replace("[1, 2]", "1, 2"),
        CLEAN.replace("\n", "   \n\n"),
        CLEAN.replace("train:\n  lr", "train.lr"),
        f"---\n# a comment\n{CLEAN}model:\n",
    ],
)
def test_the_usual_ways_of_saving_a_config_give_the_same_values(content, tmp_path):
    config = load_config(write(tmp_path / "c.yaml", content))
    assert (config.seed, config.train.lr, config.anchors.ratios) == (10, 0.001, (1, 2))
    assert (config.data.root.as_posix(), config.data.train) == ("my data/café", ("007",))


def test_overrides_win_over_the_file_and_the_file_over_its_base(tmp_path):
    write(tmp_path / "bases" / "b.yaml", "seed: 1\ntrain: {lr: 0.1, epochs: 2, momentum: 0.5}")
    path = write(tmp_path / "c.yaml", "base: bases/b.yaml\ntrain: {lr: 0.2, epochs: 3}")
    config = load_config(path, ["train.lr=0.3", "train.clip_norm=null", "data.root=/a: b #1"])
    assert (config.seed, config.train.momentum, config.train.epochs, config.train.lr) == (1, 0.5, 3, 0.3)
    assert config.train.clip_norm is None
    assert config.data.root.as_posix() == "/a: b #1"


def test_a_key_cancels_an_inherited_rival():
    config = load_config(ROOT / "configs/voc0712.yaml", ["anchors.sizes=[1,2,3,4,5]", "train.epochs=1"])
    assert config.anchors.scales is None
    assert config.train.steps is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["proposal_target.sampels=3"],
            r"proposal_target\.sampels: unknown key. Did you mean 'proposal_target\.samples'",
        ),
        (["trian.lr=3"], "Did you mean 'train'"),
        (["lr=3"], r"Did you mean 'train\.lr'"),
        (["model.num_classes=3"], "come from the data"),
        (["MODEL.ROI_HEADS.NUM_CLASSES=3"], "come from the data"),
        (["imgsz=640"], r"Ultralytics setting 'imgsz', use input\.short_side"),
        (["conf=0.3"], r"use detection\.score_threshold"),
        (["data=coco8.yaml"], r"use data\.root"),
        (["SOLVER.BASE_LR=0.01"], r"Detectron2 setting 'SOLVER\.BASE_LR', use train\.lr"),
        (["train.lr=fast"], r"train\.lr: .*number.*'fast'"),
        (["train.lr=nan"], r"train\.lr"),
        (["train.steps=0"], r"train\.steps: .*greater than 0"),
        (["train=5"], "is a section"),
        (["train.lr"], "not key=value"),
        (["device=gpu"], "auto, cpu, cuda"),
        (["anchor_target.negative_iou=0.8"], "anchor_target: negative_iou .* is above positive_iou"),
        (["input.short_side=800", "input.long_side=600"], "below short_side"),
        (["train.batch_size=3", "train.accumulate=2"], "equal parts"),
        (["anchors.sizes=[32,64]"], "2 entries for the 5 strides"),
        (["anchors.sizes=[1,2,3,4,5]", "anchors.scales=8"], "keep one"),
        (["anchors.strides=[4,8,0,0,0]"], r"list only those: strides: \[4, 8\]"),
        (["roi_head.kind=conv5"], r"model\.fpn: false"),
        (["model.pretrained=false", "model.frozen_stages=2"], "needs pretrained weights"),
        (["augment.multi_scale=[480,600]"], "not pixels"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(UserError, match=message):
        settings(*overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n\tlr: 1", "line 2.*not tabs"),
        ("train: {lr: 1}\ntrain: {epochs: 2}", "line 2: 'train' is given twice"),
        ('data: {root: "C:\\data"}', "without double quotes"),
        ("seed:1", "space after the colon"),
        ("base: c.yaml", "inherits from itself"),
        ("base: gone.yaml", r"gone\.yaml, the base of .* does not exist"),
        ("# café".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    with pytest.raises(UserError, match=message) as error:
        load_config(write(tmp_path / "c.yaml", content))
    assert "c.yaml" in str(error.value)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_survives_being_written_and_read(path):
    config = load_config(path, ["data.train=['none', '007']"])
    assert saved_and_read(config).model_dump() == config.model_dump()


def test_the_reference_page_is_the_schema():
    page = config_reference.PAGE.read_text(encoding="utf-8")
    assert page == config_reference.page(), "run scripts/config_reference.py"
    assert all(f"`{key.rpartition('.')[2]}`" in page for key in config_keys(Config))
    assert "| None |" not in page, "a key has no docstring"


def test_a_dict_is_read_as_a_file_is(tmp_path):
    given = {"base": "custom", "data": {"root": tmp_path}, "train.lr": 0.5, "anchors": "paper"}
    expected = load_config("custom", [f"data.root={tmp_path}", "train.lr=0.5", "anchors=paper", "seed=2"])
    assert load_config(given, ["seed=2"]).model_dump() == expected.model_dump()
    assert "base" in given
    with pytest.raises(UserError, match=r"Did you mean 'train\.lr'"):
        load_config({"lr": 1})


@pytest.mark.parametrize("typed", ["voc", "voc/", "./voc", "voc/data.yaml"])
def test_a_datasets_path_means_the_custom_config_and_wins_over_a_shipped_name(typed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "voc/data.yaml", "train: images\nnames: [cat]")
    assert load_config(typed).model_dump() == load_config("custom", ["data.root=voc"]).model_dump()
    assert load_config("voc.yaml").model_dump() == load_config(ROOT / "configs/voc.yaml").model_dump()


def test_what_the_user_stated_is_told_from_what_a_shipped_config_says(tmp_path):
    path = write(tmp_path / "mine.yaml", "base: custom\nmodel: {fpn_channels: 32}")
    config = override_config(load_config(path, ["train.epochs=24"]), ["seed=3"])
    config = with_settings(config, {"train.momentum": 0.5})
    assert flatten(config.stated()) == {"seed": 3, "model.fpn_channels": 32, "train.epochs": 24}


def test_strides_alone_leave_fitting_on_and_shapes_turn_it_off():
    assert load_config("custom", ["anchors.strides=[8,16]"]).anchors.auto
    assert not load_config("custom", ["anchors.strides=[8,16]", "anchors.sizes=[20,40]"]).anchors.auto


def test_keys_that_the_detector_never_reads_are_named():
    keys = ["rpn.channels=8", "proposal_target.positive_iou=0.6", "retinanet.depth=1"]
    assert load_config("custom", ["model.detector=retinanet"]).ignored_keys(Config()) == []
    assert load_config("custom", keys).ignored_keys(Config()) == ["retinanet.depth"]
    one_stage = load_config("retinanet", keys)
    assert one_stage.ignored_keys(Config()) == ["rpn.channels", "proposal_target.positive_iou"]
    assert saved_and_read(load_config("retinanet")).ignored_keys(Config()) == []


def test_keys_that_the_matching_never_reads_are_named():
    keys = ["anchor_target.positive_iou=0.5", "rpn.box_beta=1", "anchor_target.nearest=3"]
    assert sorted(load_config("custom", keys).ignored_keys(Config())) == [
        "anchor_target.positive_iou",
        "rpn.box_beta",
    ]
    assert load_config("voc", keys).ignored_keys(Config()) == ["anchor_target.nearest"]


@pytest.mark.parametrize("empty", ["null", "{}", "", "None"])
def test_an_empty_value_clears_an_inherited_mapping(empty, tmp_path):
    write(tmp_path / "b.yaml", "data: {rename: {a: b}, drop: [c]}\ndetection: {class_thresholds: {b: 0.5}}")
    overrides = [f"data.rename={empty}", f"detection.class_thresholds={empty}", "data.drop=null"]
    child = write(tmp_path / "c.yaml", "base: b.yaml\n" + "\n".join(overrides).replace("=", ": "))
    base = load_config(tmp_path / "b.yaml")
    for config in (
        load_config(child),
        load_config(tmp_path / "b.yaml", overrides),
        override_config(base, overrides),
    ):
        assert (config.data.rename, config.data.drop) == ({}, ())
        assert not config.detection.class_thresholds


def test_a_mapping_survives_later_changes_and_merges_key_by_key():
    chosen = with_settings(Config(), {"data.rename": {"a": "b", "steps": "c"}})
    assert override_config(chosen, ["seed=1", "data="]).data.rename == {"a": "b", "steps": "c"}
    assert override_config(chosen, ["data.rename.epochs=d"]).data.rename == {
        "a": "b",
        "steps": "c",
        "epochs": "d",
    }


def test_the_keys_of_other_frameworks_lead_to_real_keys_and_are_documented():
    page, keys = (ROOT / "docs/migrating.md").read_text(encoding="utf-8"), set(config_keys())
    for theirs, ours in (ULTRALYTICS | DETECTRON2).items():
        row = next(
            line for line in page.splitlines() if line.startswith("|") and f"`{theirs}`" in line.split("|")[1]
        )
        for key in re.split(" and | or ", ours):
            assert key in keys | {"--out", "--resume"} and f"`{key}" in row
