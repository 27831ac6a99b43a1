"""Names and paths lead to the images that they mean."""

import json
import shutil

import pytest

from frcnn.data.discovery.roles import roles
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from tests.helpers import as_scenes, coco_document, scenes, write, write_images, write_voc, write_yolo

TRAIN, VAL = scenes(4), scenes(3, seed=1)
NAMES = "names: [red, green, blue]\n"


def both(dataset):
    return as_scenes(dataset, "train"), as_scenes(dataset, "val")


@pytest.mark.parametrize(
    "expected",
    [
        {"field_test_may": None, "warehouse": None},
        {"train_station": None, "test_tubes": None, "dev_board": None},
        {"train2017": "train", "ValidationImages": "val", "test-set": "test"},
        {"cats_train": "train", "cats_test": "test", "crash_test": None},
        {"train_fixed": "train", "val": "val", "road test": None},
        {"instances_train_val2014": "trainval"},
    ],
)
def test_a_name_is_a_split_only_where_it_says_nothing_else(expected):
    assert roles(expected) == expected


def test_a_place_with_test_in_its_name_is_no_split(tmp_path, load):
    write_voc(tmp_path / "warehouse", tmp_path / "warehouse", TRAIN)
    write_voc(tmp_path / "field_test_may", tmp_path / "field_test_may", scenes(6, seed=2, prefix="f"))
    assert load().held_out


def test_a_class_called_train_stays_in_its_split(tmp_path, load):
    for split, made in (("train", TRAIN), ("val", VAL)):
        for kind, names in (("bus", list(made)[:2]), ("train", list(made)[2:])):
            write_voc(tmp_path / split / kind, tmp_path / split / kind, {name: made[name] for name in names})
    assert both(load()) == (TRAIN, VAL)


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("written", ["../site_b/images", "..\\site_b\\images\\", "{}/site_b/images"])
def test_a_path_is_taken_as_written_and_never_for_another_splits(written, as_list, tmp_path, load):
    for site, made in (("site_a", TRAIN), ("site_b", VAL)):
        write_yolo(tmp_path / site / "images", tmp_path / site / "labels", made)
    written = written.format(tmp_path)
    if as_list:
        written = write(tmp_path / "site_a/val.txt", "".join(f"{written}/{name}.png\n" for name in VAL)).name
    write(tmp_path / "site_a/data.yaml", f"val: {written}\ntrain: images\n{NAMES}")
    assert both(load(f"data.root={tmp_path / 'site_a'}")) == (TRAIN, VAL)
    shutil.rmtree(tmp_path / "site_b")
    with pytest.raises(UserError, match="does not exist"):
        load(f"data.root={tmp_path / 'site_a'}")


def test_a_copied_dataset_reads_itself_and_not_its_original(tmp_path, load):
    old = tmp_path / "old"
    for split, made in (("train", TRAIN), ("val", VAL)):
        write_yolo(old / split / "images", old / split / "labels", made)
    write(old / "data.yaml", f"train: {old}/train/images\nval: {old}/val/images\n{NAMES}")
    copy = shutil.copytree(old, tmp_path / "copy")
    dataset = load(f"data.root={copy}")
    assert all(
        each.path.startswith(f"{copy}/") for split in dataset.splits.values() for each in split.records
    )


def test_an_exporters_line_for_an_absent_split_gives_a_holdout_but_a_typo_stops(tmp_path, load):
    write_yolo(tmp_path / "train/images", tmp_path / "train/labels", TRAIN)
    write(
        tmp_path / "data.yaml", f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\n{NAMES}"
    )
    dataset = load()
    assert dataset.held_out
    assert any("../valid/images, which does not exist" in problem.cause for problem in dataset.problems)
    write_yolo(tmp_path / "validation/images", tmp_path / "validation/labels", VAL)
    with pytest.raises(UserError, match=r"\.\./valid/images does not exist"):
        load()


@pytest.mark.parametrize("writer", [write_voc, write_yolo])
def test_labels_follow_their_own_folder_whatever_it_is_called(writer, tmp_path, load):
    other = scenes(3, seed=2, prefix="b")
    for place, made in (("with_mask", TRAIN), ("mask", other)):
        writer(tmp_path / "images" / place, tmp_path / "annotations" / place, made)
    write_images(tmp_path / "images/background", {name: (size, []) for name, (size, _) in TRAIN.items()})
    write(tmp_path / "data.yaml", NAMES)
    dataset = load()
    assert as_scenes(dataset) == TRAIN | other
    assert not any("background" in each.path for split in dataset.splits.values() for each in split.records)
    (tmp_path / "images/with_mask/im1.png").unlink()
    with pytest.raises(UserError, match=r"with_mask/im1\.\w+: no image matches"):
        load()


@pytest.mark.parametrize("below", ["", "/images"])
def test_a_folder_that_is_gone_is_not_replaced_by_another_that_the_file_names(below, tmp_path, load):
    write_images(tmp_path / f"cam1{below}", TRAIN)
    made = {f"cam{1 + (name == 'im3')}{below}/{name}": scene for name, scene in TRAIN.items()}
    write(tmp_path / "labels.json", json.dumps(coco_document(made)))
    with pytest.raises(UserError, match=r"cam2\S*/im3\.png: no image matches"):
        load()
    (tmp_path / "cam1").rename(tmp_path / "merged")
    assert as_scenes(load()) == TRAIN


@pytest.mark.parametrize("out", ["pred", "images/pred", "images"])
def test_frcnns_own_output_is_never_data_but_a_users_file_beside_it_is(out, tmp_path, load):
    write_yolo(tmp_path / "images", tmp_path / "labels", TRAIN)
    write(tmp_path / "data.yaml", f"train: images\n{NAMES}")
    drawing, outputs = (tmp_path / "images/im0.png").read_bytes(), Outputs("predict")
    for name in ("im0.jpg", "clip/frame.jpg"):
        outputs.write(tmp_path / out / name, drawing)
    write_images(tmp_path / out, {"mine": ((32, 32), [])})
    assert as_scenes(load("data.on_unlabelled=background")) == TRAIN | {"mine": ((32, 32), [])}
