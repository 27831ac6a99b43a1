"""A run folder remembers what its weights trained on, and scoring leaves it out."""

import json
import shutil

import pytest
from PIL import Image

from frcnn.evaluation.leaks import leak_note
from frcnn.inference.trained import open_run
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from tests.helpers import ROOT, paint, scenes, tiny_config, voc_xml, write, write_devkit, write_voc

SCENES = scenes(10)


def one_step(root, out, *overrides):
    return train(tiny_config(f"data.root={root}", "train.steps=1", *overrides), out)


def scored(run, *overrides):
    return open_run(run, overrides, silent).dataset.splits["val"]


def ids(split):
    return {each.id for each in split.records}


def leak_metrics(split):
    return {"trained_on": split.trained_on, "left_out": split.left_out}


def export_again(folder, made):
    """As JPEGs of twice the size, under other names."""
    for name, ((height, width), objects) in made.items():
        doubled = [(kind, [2 * value for value in box]) for kind, box in objects]
        write(folder / f"new_{name}.xml", voc_xml((2 * height, 2 * width), doubled))
        paint((height, width), objects).resize((2 * width, 2 * height)).save(folder / f"new_{name}.jpg")
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    home = tmp_path_factory.mktemp("first")
    write_voc(home / "data", home / "data", SCENES)
    return one_step(home / "data", home / "run")


@pytest.fixture(scope="module")
def held_out(first):
    return set(json.loads(first.holdout.read_text()))


def test_the_holdout_is_found_again_in_a_new_export(first, held_out, tmp_path):
    split = scored(first.path, f"data.root={export_again(tmp_path, SCENES)}")
    assert ids(split) == {f"new_{name}" for name in held_out}
    assert leak_note(leak_metrics(split)) == ""


def test_training_images_are_left_out_or_refused_or_counted(first, held_out, tmp_path):
    seen = {name: scene for name, scene in SCENES.items() if name not in held_out}
    unseen = scenes(3, seed=7, prefix="x")
    root = "data.root=" + str(write_devkit(tmp_path, train=seen, val=seen | unseen, test=seen))
    split = scored(first.path, root)
    assert (ids(split), leak_metrics(split)) == (set(unseen), {"trained_on": 0, "left_out": 8})
    with pytest.raises(UserError, match=r"trained on all 8 images of 'test'.*eval\.allow_training_images"):
        scored(first.path, root, "data.val=test")
    for on_purpose in ([root, "eval.allow_training_images=true"], [root, "data.val=train"], ["data.val=all"]):
        assert "trained on 8 of these" in leak_note(leak_metrics(scored(first.path, *on_purpose)))


def test_fine_tuning_holds_out_only_unseen_images_and_remembers_the_chain(first, held_out, tmp_path):
    export = export_again(tmp_path / "export", SCENES)
    second = one_step(export, tmp_path / "second", f"train.init_from={first.path}", "seed=5")
    assert set(json.loads(second.holdout.read_text())) == {f"new_{name}" for name in held_out}

    write_voc(tmp_path / "other", tmp_path / "other", scenes(5, seed=3))
    third = one_step(tmp_path / "other", tmp_path / "third", f"train.init_from={second.weights}")
    moved = shutil.move(third.path, tmp_path / "moved")
    shutil.rmtree(second.path)
    assert ids(scored(moved, f"data.root={first.path.parent / 'data'}")) == held_out


def test_fine_tuning_stops_if_the_earlier_weights_saw_all_validation_images(first, held_out, tmp_path):
    seen = {name: scene for name, scene in SCENES.items() if name not in held_out}
    write_devkit(tmp_path / "data", train=scenes(4, seed=3, prefix="x"), val=seen)
    with pytest.raises(UserError, match=r"train\.init_from trained on"):
        one_step(tmp_path / "data", tmp_path / "run", f"train.init_from={first.path}")


def test_eval_scores_the_holdout_that_replaced_a_leaking_split(tmp_path):
    write_devkit(tmp_path / "data", train=SCENES, val=SCENES)
    run = one_step(tmp_path / "data", tmp_path / "run")
    assert ids(scored(run.path)) == set(json.loads(run.holdout.read_text()))


@pytest.fixture
def old(tmp_path):
    """The first release's run, with its data no longer where it was."""
    folder = shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "old")
    weights = folder / "run/model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"root: /tmp/fx/data", b"root: /no/such/dir"))
    return folder


def test_format_1_weights_find_their_training_images_through_the_run_folder(old):
    split = scored(old / "run", f"data.root={old / 'data'}", "data.val=all")
    assert (len(split.records), split.trained_on) == (15, 12)
    for image in sorted((old / "data/images").glob("im1?.png")):
        Image.open(image).convert("RGBA").save(image)
    split = scored(old / "run", f"data.root={old / 'data'}")
    assert (ids(split), split.trained_on) == ({"im11", "im13", "im3"}, 0)


def test_format_1_weights_say_when_they_cannot_tell(old, tmp_path):
    write_voc(tmp_path / "other", tmp_path / "other", scenes(4, seed=8))
    split = scored(old / "run", f"data.root={tmp_path / 'other'}")
    assert len(split.records) == 4
    assert "not known" in leak_note(leak_metrics(split))
