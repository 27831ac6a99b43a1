"""Labels are read as they were meant, or the run stops with the cause."""

import json
import shutil
import typing
import unicodedata

import pytest

from frcnn.config.data import DataSection
from frcnn.data.dataset import load_for_scoring
from frcnn.data.formats.table import FORMATS
from frcnn.utils.errors import UserError
from tests.helpers import (
    as_scenes,
    coco_document,
    scenes,
    settings,
    voc_xml,
    write,
    write_images,
    write_voc,
    write_yolo,
)

TRAIN, VAL = scenes(4), scenes(2, seed=1, prefix="v")
NAMES = "names: [red, green, blue]\n"
YAML = f"train: images/train\nval: images/val\n{NAMES}"


def yolo(root, yaml=YAML):
    for split, made in (("train", TRAIN), ("val", VAL)):
        write_yolo(root / "images" / split, root / "labels" / split, made)
    if yaml:
        write(root / "data.yaml", yaml)


def rewrite(paths, change):
    for path in paths:
        path.write_text("".join(f"{change(line)}\n" for line in path.read_text().splitlines()))


def coco(root, change=lambda row: row, categories=None):
    for split, made in (("train", TRAIN), ("val", VAL)):
        write_images(root, made)
        document = coco_document(made)
        rows = [
            change(row | document["images"][row["image_id"]] | {"id": row["id"]})
            for row in document["annotations"]
        ]
        document |= {"annotations": rows, "categories": categories or document["categories"]}
        write(root / f"{split}.json", json.dumps(document))


def test_the_config_offers_the_tables_formats():
    choices, _ = typing.get_args(DataSection.model_fields["format"].annotation)
    assert set(typing.get_args(choices)) == set(FORMATS)


@pytest.mark.parametrize(
    "change",
    [
        lambda line: f"{line} 0.87",
        lambda line: f"{line} 12",
        lambda line: f"{line} 0.87 1",
        lambda line: f"{line} 31.0 0.87",
        lambda line: f"{line} 0.5" + " 7" * (line[0] == "0"),
        lambda line: line.replace(" ", " 14 ", 1),
        lambda line: f"{line} 0.1 0.1 1 0.2 0.2 {line[0]}",
    ],
)
def test_scores_track_ids_and_keypoints_leave_the_box(change, tmp_path, load):
    yolo(tmp_path)
    rewrite(tmp_path.glob("labels/*/*.txt"), change)
    assert as_scenes(load()) == TRAIN | VAL


def test_a_triangle_among_polygons_is_a_triangle(tmp_path, load):
    yolo(tmp_path)
    write(tmp_path / "labels/train/im1.txt", "0 .5 .5 .25 .25 .75 1\n1 0 0 .5 0 .5 .5 0 .5")
    assert as_scenes(load())["im1"][1] == [("red", (24, 16, 72, 64)), ("green", (0, 0, 48, 32))]


def test_class_numbers_may_have_gaps_and_are_kept(tmp_path, load):
    yolo(tmp_path, YAML.replace(NAMES, "names: {12: blue, 10: red, 11: green, 40: owl}"))
    rewrite(tmp_path.glob("labels/*/*.txt"), lambda line: f"1{line}")
    dataset = load()
    assert as_scenes(dataset) == TRAIN | VAL
    assert (dataset.classes, dataset.splits["val"].category_ids) == (
        ["red", "green", "blue", "owl"],
        [10, 11, 12, 40],
    )


def test_each_folder_follows_its_own_class_list_unless_the_yaml_disagrees(tmp_path, load):
    yolo(tmp_path, None)
    write(tmp_path / "labels/train/classes.txt", "red\ngreen\nblue")
    write(tmp_path / "labels/val/classes.txt", "Blue\ngreen\nred")
    rewrite(tmp_path.glob("labels/val/v*.txt"), lambda line: f"{2 - int(line[0])}{line[1:]}")
    dataset = load()
    assert as_scenes(dataset) == TRAIN | VAL
    assert [split.category_ids for split in dataset.splits.values()] == [[0, 1, 2], [2, 1, 0]]
    write(tmp_path / "data.yaml", YAML)
    with pytest.raises(UserError, match=r"0 is 'red' in \S+data\.yaml, but 'Blue' in \S+val/classes\.txt"):
        load()


def test_the_yaml_may_rename_the_classes_of_a_list_beside_it_but_not_reorder_them(tmp_path, load):
    yolo(tmp_path)
    write(tmp_path / "classes.txt", "rouge\ngreen\nblue")
    assert as_scenes(load()) == TRAIN | VAL
    write(tmp_path / "classes.txt", "green\nblue")
    with pytest.raises(UserError, match="The class lists disagree"):
        load()


@pytest.mark.parametrize(
    ("usual", "other", "merged"),
    [
        ("cat", "Cat", True),
        ("café", unicodedata.normalize("NFD", "café"), True),
        ("traffic light", "Traffic_light", True),
        ("t-shirt", "T-shirt", True),
        ("a", "A", False),
        ("letter_a", "letter_A", False),
        ("1", "-1", False),
    ],
)
def test_one_name_typed_two_ways_is_one_class(usual, other, merged, tmp_path, load):
    names = [other, usual, usual]
    write_voc(
        tmp_path, tmp_path, {f"{i}": ((64, 64), [(name, (1, 1, 9, 9))]) for i, name in enumerate(names)}
    )
    assert load().classes == ([usual] if merged else sorted([usual, other]))


def test_names_that_a_list_or_a_model_tells_apart_stay_apart(tmp_path, load):
    names = ["Polish", "polish", "polish"]
    write_voc(
        tmp_path, tmp_path, {f"{i}": ((64, 64), [(name, (1, 1, 9, 9))]) for i, name in enumerate(names)}
    )
    for known, labels in ((["polish", "Polish"], [1, 0, 0]), (["owl", "POLISH"], [1, 1, 1])):
        dataset = load_for_scoring(settings(f"data.root={tmp_path}"), classes=known)
        assert dataset.classes == known
        assert [record.objects.labels.item() for record in dataset.splits["val"].records] == labels
    write(tmp_path / "classes.txt", "polish\nPolish")
    assert load().classes == ["Polish", "polish"]


def test_a_repeated_category_name_is_one_class_unless_its_groups_differ(tmp_path, load):
    categories = [{"id": 1, "name": "mouse"}, {"id": 2, "name": "cat"}, {"id": 3, "name": "mouse"}]
    coco(tmp_path, categories=categories)
    dataset = load()
    assert (dataset.classes, dataset.splits["val"].category_ids) == (["mouse", "cat"], [1, 2])
    assert [name for name, _ in as_scenes(dataset)["im2"][1]] == ["mouse", "mouse"]
    coco(tmp_path, categories=[row | {"supercategory": f"group {row['id']}"} for row in categories])
    assert load().classes == ["mouse (1)", "cat", "mouse (3)"]


def test_a_class_without_a_name_is_called_by_its_number(tmp_path, load):
    coco(tmp_path / "c", categories=[{"id": 1, "name": None}, {"id": 2, "name": " "}, {"id": 3, "name": ""}])
    yolo(tmp_path / "y", YAML.replace(NAMES, "names: [red, '', '']"))
    yolo(tmp_path / "e", None)
    write(tmp_path / "e/classes.txt", "\n")
    classes = [load(f"data.root={tmp_path / root}").classes for root in "cye"]
    assert classes == [["1", "2", "3"], ["red", "1", "2"], ["0", "1", "2"]]


def test_boxes_in_fractions_of_the_image(tmp_path, load):
    def fractions(row):
        return row | {
            "bbox": [v / s for v, s in zip(row["bbox"], [row["width"], row["height"]] * 2, strict=True)]
        }

    coco(tmp_path, fractions)
    assert as_scenes(load()) == TRAIN | VAL
    write(tmp_path / "a.xml", voc_xml((64, 96), [("red", (-0.75, -0.5, 0.5, 1))]))
    write(tmp_path / "b.xml", voc_xml((64, 96), [("red", (1, 1, 9, 9))]))
    write_images(tmp_path, dict.fromkeys("ab", ((64, 96), [])))
    assert as_scenes(load("data.format=voc", "data.on_unlabelled=skip"))["a"][1] == [
        ("red", (24, 32, 48, 64))
    ]
    coco(tmp_path, lambda row: row | {"bbox": [0.8, 0.5, 0.4, 0.2]})
    with pytest.raises(UserError, match="If x and y are the centre"):
        load("data.format=coco")


@pytest.mark.parametrize(
    ("degrees", "box"),
    [
        (90.0, (27, 12, 37, 52)),
        ("-270", (27, 12, 37, 52)),
        (30, (12.179, 17.67, 51.821, 46.33)),
        ("left", (12, 27, 52, 37)),
    ],
)
def test_cvats_rotation_gives_the_upright_box(degrees, box, tmp_path, load):
    coco(tmp_path, lambda row: row | {"bbox": [12, 27, 40, 10], "attributes": {"rotation": degrees}})
    attribute = (
        f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    )
    for name, (size, _) in (TRAIN | VAL).items():
        xml = voc_xml(size, [("red", (12, 27, 52, 37))]).replace("</object>", f"{attribute}</object>")
        write(tmp_path / f"{name}.xml", xml)
    for name in ("coco", "voc"):
        assert as_scenes(load(f"data.format={name}"))["im0"][1][0] == ("red", box)


def test_a_class_of_crowds_needs_a_choice(tmp_path, load):
    coco(tmp_path, lambda row: row | {"iscrowd": int(row["category_id"] == 3)})
    with pytest.raises(
        UserError, match=r"(?s)2 of the 2 'blue' objects have iscrowd=1.*data\.on_crowd=object"
    ):
        load()
    assert as_scenes(load("data.on_crowd=object")) == TRAIN | VAL
    assert [name for name, _ in as_scenes(load("data.on_crowd=ignore"))["im1"][1]] == ["green"]


@pytest.mark.parametrize("yaml", [YAML, None])
def test_a_split_that_has_lost_its_labels_stops_the_run(yaml, tmp_path, load):
    yolo(tmp_path, yaml)
    for number in (1, 2, 3):
        (tmp_path / f"labels/train/im{number}.txt").unlink()
    with pytest.raises(UserError, match=r"(?s)3 of the 4 images of 'train' have no label file.*=background"):
        load()
    assert len(load("data.on_unlabelled=background").splits["train"].records) == 4
    shutil.rmtree(tmp_path / "labels/val")
    with pytest.raises(UserError, match="2 of the 2 images of 'val' have no label file"):
        load()
    with pytest.raises(UserError, match="'val' has no objects"):
        load("data.on_unlabelled=background")


@pytest.mark.parametrize("own", [None, ""])
@pytest.mark.parametrize("place", ["images/train", "labelme"])
def test_an_image_with_labels_of_another_format_is_not_background(own, place, tmp_path, load):
    yolo(tmp_path)
    (tmp_path / "labels/train/im2.txt").unlink()
    if own is not None:
        write(tmp_path / "labels/train/im2.txt", own)
    write(tmp_path / place / "im2.json", '{"shapes": [], "title": "no objects"}')
    assert as_scenes(load())["im2"][1] == []
    write(tmp_path / place / "im2.json", '{"shapes": [\n {"label": "red", "points": [[1, 1], [9, 9]]}]}')
    if own is None:
        assert as_scenes(load())["im2"][1] == [("red", (1, 1, 9, 9))]
    with pytest.raises(UserError, match=r"im2\.json: holds labels that were not read"):
        load(*["data.format=yolo"] * (own is None))


@pytest.mark.parametrize("writer", [write_voc, write_yolo])
def test_stray_files_of_other_formats_hide_nothing(writer, tmp_path, load):
    writer(tmp_path / "images", tmp_path / "labels", TRAIN)
    write(tmp_path / "data.yaml", NAMES)
    write(tmp_path / "meta/im0.xml", "<camera/>")
    write(tmp_path / "meta/instances_log.json", "{}")
    assert as_scenes(load()) == TRAIN
