"""The same scenes, laid out as each tool leaves them, read as the same boxes."""

import json
import re

import numpy as np
import pytest

from frcnn.utils.errors import UserError
from tests.helpers import (
    COLORS,
    as_scenes,
    coco_document,
    random_boxes,
    scenes,
    voc_xml,
    write,
    write_coco,
    write_devkit,
    write_images,
    write_voc,
    write_yolo,
)

NAMES = "names: [red, green, blue]\n"
TRAIN, VAL = scenes(4), scenes(2, seed=1, prefix="v")


def devkit(root, train, val):
    write_devkit(root / "VOCdevkit/VOC2012", train=train, val=val, trainval=train | val)
    write_images(root / "VOCdevkit/VOC2012/SegmentationClass", train)
    write(root / "VOCdevkit/VOC2012/ImageSets/Main/red_train.txt", "".join(f"{name} -1\n" for name in train))


def vott(root, train, val):
    write_voc(root / "JPEGImages", root / "Annotations", train | val)
    for split, made in (("train", train), ("val", val)):
        for kind in ("red", "green"):
            write(root / f"ImageSets/Main/{kind}_{split}.txt", "\n".join(f"{name}.png 1" for name in made))


def voc_beside_in_subfolders(root, train, val):
    write_voc(root / "Train", root / "Train", train)
    write_voc(root / "test", root / "test", val)


def voc_in_folders_of_any_name(root, train, val):
    write_voc(root / "照片/training", root / "étiquettes/training", train)
    write_voc(root / "照片/validation", root / "étiquettes/validation", val)


def coco_official(root, train, val):
    write_coco(root / "train2017", root / "annotations/instances_train2017.json", train)
    write_coco(root / "val2017", root / "annotations/instances_val2017.json", val)
    write(root / "annotations/captions_val2017.json", '{"images": [{}], "annotations": []}')


def coco_roboflow(root, train, val):
    for split, made in (("train", train), ("valid", val), ("test", val)):
        write_images(root / split, made)
        document = coco_document(made)
        document["categories"] = [{"id": 0, "name": "red", "supercategory": "none"}] + [
            row | {"supercategory": "red"} for row in document["categories"]
        ]
        write(root / split / "_annotations.coco.json", json.dumps(document))


def coco_cvat(root, train, val):
    write_coco(root / "images/Train", root / "annotations/instances_Train.json", train, ids=(0, 5, 9))
    write_coco(root / "images/Validation", root / "annotations/instances_Validation.json", val, ids=(3, 2, 1))


def yolo_ultralytics(root, train, val):
    write_yolo(root / "images/train", root / "labels/train", train)
    write_yolo(root / "images/val", root / "labels/val", val)
    paths = "path: C:\\Users\\me\\my data\ntrain: Images\\Train\nval: D:/old/set/images/val\n"
    write(root / "data.yaml", f"{paths}names:\n  0: red\n  2: blue\n  1: green\n")


def yolo_roboflow(root, train, val):
    write_yolo(root / "train/images", root / "train/labels", train)
    write_yolo(root / "valid/images", root / "valid/labels", val)
    write(
        root / "data.yaml",
        f"train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 3\n{NAMES}",
    )


def yolo_lists(root, train, val):
    write_yolo(root / "pictures", root / "pictures", train | val)
    write(root / "a.txt", "".join(f"./pictures/{name}.png\n" for name in train))
    write(root / "b.txt", "".join(f"data\\pictures\\{name}.png\n" for name in val))
    write(root / "set.yml", f"train: a.txt\nval: [b.txt]\n{NAMES}")


def darknet(root, train, val):
    write_yolo(root / "obj", root / "obj", train | val)
    write(root / "obj.names", "red\ngreen\nblue\n")
    for split, made in (("train", train), ("test", val)):
        write(root / f"{split}.txt", "".join(f"data/obj/{name}.png\n" for name in made))
    write_images(root / "runs/detect/predict", train)


def voc_lists_at_the_top(root, train, val):
    write_voc(root / "pictures", root / "xml", train | val)
    for split, made in (("train", train), ("val", val)):
        write(root / f"{split}.txt", "".join(f"C:\\set\\pictures\\{name}.png\n" for name in made))


def yolo_classes_txt(root, train, val):
    write_yolo(root / "train/pics", root / "train/txt", train)
    write_yolo(root / "val/pics", root / "val/txt", val)
    write(root / "train/txt/classes.txt", "red\ngreen\nblue\n")


LAYOUTS = [
    *(devkit, vott, voc_beside_in_subfolders, voc_in_folders_of_any_name),
    *(coco_official, coco_roboflow, coco_cvat),
    *(darknet, voc_lists_at_the_top, yolo_ultralytics, yolo_roboflow, yolo_lists, yolo_classes_txt),
]


def random_scenes(rng, prefix):
    made = {}
    for number in range(4):
        size = tuple(rng.integers(20, 90, 2).tolist())
        boxes = {tuple(box) for box in random_boxes(rng, [6, 0, 1, 12][number], *size).long().tolist()}
        boxes = {box for box in boxes if box[2] + box[3] - box[0] - box[1] > 2}  # points are left out
        made[f"{prefix} é.{number}"] = (size, [(str(rng.choice(list(COLORS))), box) for box in sorted(boxes)])
    return made


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes_and_is_left_untouched(layout, seed, tmp_path, load):
    rng = np.random.default_rng(seed)
    train, val = random_scenes(rng, "a"), random_scenes(rng, "b")
    layout(tmp_path, train, val)
    for folder in {path.parent for path in tmp_path.rglob("*.*") if "ImageSets" not in path.parts}:
        for stray in ("Thumbs.db", ".DS_Store", "._a.xml", "temp", "README.txt", "notes.json"):
            write(folder / stray, "stray")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    dataset = load()

    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (train, val)
    assert sorted(dataset.classes) == sorted(COLORS)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines and trailing spaces": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("layout", [devkit, coco_official, yolo_lists, yolo_classes_txt])
def test_the_way_a_file_was_saved_changes_nothing(layout, saving, tmp_path, load):
    layout(tmp_path, TRAIN, VAL)
    for path in tmp_path.rglob("*"):
        if path.suffix in (".xml", ".json", ".txt", ".yml"):
            path.write_bytes(SAVINGS[saving](path.read_text()))
    assert as_scenes(load()) == TRAIN | VAL


@pytest.mark.parametrize(
    ("layout", "files", "pattern", "spell"),
    [
        (devkit, "*.xml", r"(?<=>)\d+(?=<)", lambda value: f"\n {value}.0 "),
        (devkit, "*.xml", r"(?<=>)\d+(?=<)", lambda value: f"{float(value):+e}"),
        (devkit, "*.xml", r"(?<=>)\d+(?=<)", lambda value: f"{value},00"),
        (coco_official, "inst*.json", r"(?<= )\d+(?=,?\n)", lambda value: f"{value}.0"),
        (coco_official, "inst*.json", r"(?<= )\d+(?=,?\n)", lambda value: f'"{value}"'),
        (yolo_roboflow, "*.txt", r"[\d.]+", lambda value: f"{float(value):.12E}"),
        (yolo_roboflow, "*.txt", r"[\d.]+", lambda value: value.replace(".", ",")),
        (yolo_roboflow, "*.txt", " ", lambda _: "\t "),
        (yolo_roboflow, "*.txt", " ", lambda _: ","),
    ],
)
def test_the_spelling_of_numbers_changes_nothing(layout, files, pattern, spell, tmp_path, load):
    layout(tmp_path, TRAIN, VAL)
    for path in tmp_path.rglob(files):
        path.write_text(re.sub(pattern, lambda found: spell(found[0]), path.read_text()))
    assert as_scenes(load()) == TRAIN | VAL


@pytest.mark.parametrize(
    "layout", [voc_in_folders_of_any_name, coco_official, yolo_ultralytics, yolo_classes_txt]
)
def test_files_of_one_name_in_two_splits_are_kept_apart(layout, tmp_path, load):
    val = scenes(3, seed=5)
    layout(tmp_path, TRAIN, val)
    dataset = load()
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (TRAIN, val)
    assert all("val" in each.path.removeprefix(str(tmp_path)) for each in dataset.splits["val"].records)


@pytest.mark.parametrize(
    "layout", [voc_in_folders_of_any_name, coco_official, yolo_ultralytics, yolo_classes_txt]
)
def test_a_missing_image_is_not_replaced_by_another_splits(layout, tmp_path, load):
    layout(tmp_path, TRAIN, scenes(3, seed=5))
    next(path for path in tmp_path.rglob("im1.png") if "val" in str(path.relative_to(tmp_path))).unlink()
    with pytest.raises(UserError, match=r"im1\.\w+: no image matches"):
        load()
    assert len(load("data.on_missing_image=skip").splits["val"].records) == 2


def test_splits_can_be_chosen_joined_and_taken_from_any_subfolder(tmp_path, load):
    for seed, name in enumerate(("day", "dusk", "night")):
        write_voc(tmp_path / name, tmp_path / name, scenes(2, seed))
    dataset = load("data.train=[day,dusk]", "data.val=night")
    assert [each.id for each in dataset.splits["train"].records] == [
        f"{name}/im{number}.png" for name in ("day", "dusk") for number in range(2)
    ]
    assert len(dataset.splits["val"].records) == 2


def test_naming_only_the_validation_split_keeps_its_images_out_of_training(tmp_path, load):
    write_voc(tmp_path / "day", tmp_path / "day", TRAIN)
    write_voc(tmp_path / "night", tmp_path / "night", VAL)
    dataset = load("data.val=night")
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (TRAIN, VAL)


def test_an_unknown_or_ambiguous_split_lists_the_choices(tmp_path, load):
    write_devkit(tmp_path / "VOC2007", trainval=TRAIN, test=VAL)
    write_devkit(tmp_path / "VOC2012", trainval=TRAIN)
    with pytest.raises(UserError, match=r"Set data\.train from: .*VOC2012/trainval"):
        load()
    with pytest.raises(UserError, match="Did you mean 'VOC2007/test'"):
        load("data.train=VOC2012/trainval", "data.val=VOC2007/tset")


def test_two_formats_in_one_folder_need_a_choice(tmp_path, load):
    write_voc(tmp_path, tmp_path, TRAIN)
    write_yolo(tmp_path, tmp_path, TRAIN)
    with pytest.raises(UserError, match=r"data\.format=voc or data\.format=yolo"):
        load()
    assert load("data.format=yolo").classes == ["0", "1", "2"]


def test_the_holdout_is_seeded_and_leaves_every_class_a_training_image(tmp_path, load):
    rare = {f"rare{number}": ((64, 64), [(f"kind{number}", (1, 1, 9, 9))]) for number in range(10)}
    write_voc(tmp_path, tmp_path, scenes(20) | rare)
    first, again, other = (as_scenes(load(f"seed={seed}"), "val") for seed in (0, 0, 1))
    assert len(first) == 6
    assert first == again != other
    assert not set(first | other) & set(rare)
    assert not set(first) & set(as_scenes(load(), "train"))


@pytest.mark.parametrize("encoding", ["GBK", "UTF-16", "Shift_JIS"])
def test_a_declared_encoding_is_honoured(encoding, tmp_path, load):
    made = {name: ((64, 64), [("猫", (1, 1, 9, 9))]) for name in "ab"}
    write_images(tmp_path, made)
    for name, scene in made.items():
        write(
            tmp_path / f"{name}.xml",
            f'<?xml version="1.0" encoding="{encoding}"?>{voc_xml(*scene)}'.encode(encoding),
        )
    assert load().classes == ["猫"]


def test_voc_parts_missing_tags_and_a_stale_filename(tmp_path, load):
    write_voc(tmp_path, tmp_path, TRAIN)
    (tmp_path / "im0.png").rename(tmp_path / "IM0.JPG")
    box = "<bndbox><ymax>30.5</ymax><xmin>0</xmin><ymin>11</ymin><xmax>20</xmax></bndbox>"
    part = f"<part><name>hand</name>{box.replace('20', '5')}</part>"
    xml = (
        f"<annotation><filename>im1.png</filename><object>{part}<name> red </name>{box}</object></annotation>"
    )
    write(tmp_path / "im0.xml", xml)
    assert as_scenes(load())["IM0"] == ((80, 64), [("red", (0, 10, 20, 30.5))])


def test_yolo_polygons_and_names_that_yaml_would_convert(tmp_path, load):
    write_images(tmp_path, {name: ((50, 100), []) for name in "ab"})
    for name in "ab":
        write(tmp_path / f"{name}.txt", "1 0.1 0.2 0.5 0.1 0.3 0.8\n")
    write(tmp_path / "data.yaml", "names: [no, 007, null]")
    dataset = load()
    assert dataset.classes == ["no", "007", "null"]
    assert as_scenes(dataset)["a"][1] == [("007", (10, 5, 50, 40))]


def test_coco_ids_are_kept_for_each_split(tmp_path, load):
    coco_cvat(tmp_path, TRAIN, VAL)
    dataset = load()
    assert dataset.classes == ["red", "green", "blue"]
    assert [split.category_ids for split in dataset.splits.values()] == [[0, 5, 9], [3, 2, 1]]


@pytest.mark.parametrize("bbox", ["kept", [], None, "absent"])
@pytest.mark.parametrize("indent", [None, 2])
def test_coco_masks_change_nothing_and_polygons_stand_in_for_a_missing_box(bbox, indent, tmp_path, load):
    write_images(tmp_path, TRAIN)
    document = coco_document(TRAIN)
    for number, row in enumerate(document["annotations"]):
        x, y, width, height = row["bbox"]
        row["segmentation"] = [[x, y, x + width, y, x, y + 1], [x, y + height, x + 1, y + height, x, y]]
        if number == 0:
            row["segmentation"] = {"counts": [1, 2], "size": [8, 8]}
        elif number == 1 and bbox == "absent":
            del row["bbox"]
        elif number == 1 and bbox != "kept":
            row["bbox"] = bbox
    write(tmp_path / "labels.json", json.dumps(document, indent=indent))
    assert as_scenes(load()) == TRAIN
