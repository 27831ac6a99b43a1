import json
import os

import pytest

from frcnn.cli.main import main
from frcnn.data.discovery import files
from frcnn.utils.errors import UserError
from tests.helpers import (
    ROOT,
    as_scenes,
    coco_document,
    scenes,
    voc_xml,
    write,
    write_coco,
    write_devkit,
    write_images,
    write_voc,
    write_yolo,
)

GOOD = ("red", (10, 10, 20, 20))


def with_odd_image(root, objects, size=(64, 64), recorded=None):
    write_devkit(root, train=scenes(3) | {"odd": (size, [])}, val=scenes(1, seed=1, prefix="v"))
    return write(root / "Annotations/odd.xml", voc_xml(recorded or size, objects))


@pytest.mark.parametrize(
    ("bbox", "trained_on", "cause"),
    [
        ([30, 40, -25, -35], [(5, 5, 30, 40)], "swapped corners"),
        ([-3, 50, 20, 16], [(0, 50, 17, 64)], "reaches 3 px outside"),
        ([5, 5, 0, 10], [], "no area"),
        ([5, 5, 1, 1], [], "single point"),
        ([10, 10, 10, 10], [], "exact duplicate"),
    ],
)
def test_a_repair_is_made_and_counted_and_scoring_keeps_the_object(bbox, trained_on, cause, tmp_path, load):
    made = {"a": ((64, 64), [GOOD])}
    write_images(tmp_path, made)
    document = coco_document(made)
    document["annotations"].append(document["annotations"][0] | {"id": 1, "bbox": bbox})
    write(tmp_path / "instances_train.json", json.dumps(document))
    write_coco(tmp_path, tmp_path / "instances_val.json", {"b": ((64, 64), [("red", (30, 30, 50, 50))])})
    dataset = load()
    assert [box for _, box in as_scenes(dataset)["a"][1]] == [GOOD[1], *trained_on]
    assert [cause in problem.cause for problem in dataset.problems] == [True]
    assert dataset.splits["train"].records[0].objects.scored.sum() == 2


def test_swapped_voc_corners_give_the_box_that_was_meant(tmp_path, load):
    path = with_odd_image(tmp_path, [GOOD])
    path.write_text(
        path.read_text().replace("xmin", "x").replace("xmax", "xmin").replace("<x>11</x>", "<xmax>11</xmax>")
    )
    assert as_scenes(load())["odd"][1] == [GOOD]


def test_a_size_of_zero_is_taken_from_the_image(tmp_path, load):
    with_odd_image(tmp_path, [GOOD], size=(40, 50), recorded=(0, 0))
    assert as_scenes(load())["odd"] == ((40, 50), [GOOD])


def test_a_wrong_size_stops_the_run_and_both_choices_work(tmp_path, load):
    with_odd_image(tmp_path, [GOOD], recorded=(32, 128))
    with pytest.raises(UserError, match=r"(?s)odd\.xml: records the size 128×32.*64×64.*=keep.*=rescale"):
        load()
    assert as_scenes(load("data.on_size_mismatch=keep"))["odd"][1] == [GOOD]
    assert as_scenes(load("data.on_size_mismatch=rescale"))["odd"][1] == [("red", (5, 20, 10, 40))]


def test_a_box_far_outside_stops_the_run_unless_clipping_is_chosen(tmp_path, load):
    with_odd_image(tmp_path, [("red", (60, 10, 100, 20)), ("red", (70, 10, 100, 20))])
    with pytest.raises(UserError, match=r"(?s)mostly outside.*data\.on_outside=clip"):
        load()
    assert as_scenes(load("data.on_outside=clip"))["odd"][1] == [("red", (60, 10, 64, 20))]


def test_all_fatal_problems_are_reported_at_once(tmp_path, load):
    write_devkit(tmp_path, train=scenes(7), val=scenes(1, prefix="v"))
    good = voc_xml((64, 96), [GOOD])
    write(tmp_path / "Annotations/im0.xml", good[:-20])
    write(tmp_path / "Annotations/im1.xml", good.replace("<xmax>20", "<xmax>wide"))
    write(tmp_path / "Annotations/im2.xml", good.replace("<name>red</name>", ""))
    write(tmp_path / "Annotations/im4.xml", good.replace("<xmax>20", "<xmax>1,020"))
    write(tmp_path / "JPEGImages/im3.png", "not a picture")
    (tmp_path / "Annotations/im5.xml").unlink()
    (tmp_path / "JPEGImages/v0.png").unlink()
    with pytest.raises(UserError) as error:
        load()
    for text in (
        *("im0.xml: malformed XML", "im1.xml: xmax of the object at line 4 is 'wide'", "has no <name>"),
        *(
            "im3.png: unreadable",
            "may mark thousands",
            "line 6 lists 'im5'",
            "v0.xml: no image",
            "7 problems",
        ),
    ):
        assert text in str(error.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("3 0.5 0.5 0.1 0.1", "line 2: class index 3 is out of range 0 to 2"),
        ("-1 0.5 0.5 0.1 0.1", "out of range"),
        ("0 0.5 0.5 0.1", "has 4 values"),
        ("0 0.5 0.5 0.1 0.1 0.98 0.7", "a triangle, or a box with two more columns"),
        ("0 0.98 0.5 0.5 0.2 0.2", "a score before its box"),
        ("0 30 30 10 10", "look like pixels"),
        ("0 nan 0.5 0.1 0.1", "not a number"),
    ],
)
def test_a_bad_yolo_line_is_named(line, message, tmp_path, load):
    write_yolo(tmp_path, tmp_path, scenes(3))
    write(tmp_path / "classes.txt", "red\ngreen\nblue")
    write(tmp_path / "im1.txt", f"0 0.5 0.5 0.2 0.2\n{line}")
    with pytest.raises(UserError, match=message):
        load()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "malformed JSON"),
        (lambda text: text.replace('"category_id": 1', '"category_id": 8'), "category_id 8 is not among"),
        (lambda text: text.replace('"image_id": 1', '"image_id": 8'), "image_id 8 is not among"),
        (lambda text: text.replace('"bbox"', '"box"'), "bbox is not"),
        (lambda text: text.replace('"id": 1, "file', '"id": 0, "file'), "two images have the id 0"),
        (lambda text: text.replace("categories", "kinds"), "no list of 'categories'"),
    ],
)
def test_a_bad_coco_file_is_named(spoil, message, tmp_path, load):
    write_images(tmp_path, scenes(3))
    write(tmp_path / "labels.json", spoil(json.dumps(coco_document(scenes(3)))))
    with pytest.raises(UserError, match=rf"labels\.json.*{message}"):
        load()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_refused(encoding, tmp_path, load):
    path = with_odd_image(tmp_path, [("&big;", GOOD[1])])
    write(
        path,
        f'<!DOCTYPE a [<!ENTITY small "x"><!ENTITY big "&small;&small;">]>{path.read_text()}'.encode(
            encoding
        ),
    )
    with pytest.raises(UserError, match="XML entities"):
        load()


def test_an_annotation_file_over_the_limit_is_refused(tmp_path, load):
    os.truncate(with_odd_image(tmp_path, []), files.MAX_XML_BYTES + 1)
    with pytest.raises(UserError, match=r"odd\.xml: .* over the limit of 32 MiB"):
        load()


def test_images_without_a_label_file_follow_the_formats_custom(tmp_path, load):
    write_voc(tmp_path, tmp_path, scenes(3))
    write_yolo(tmp_path, tmp_path, scenes(3))
    write_images(tmp_path, {"empty": ((64, 64), [])})
    assert as_scenes(load("data.format=yolo"))["empty"] == ((64, 64), [])
    assert "empty" in as_scenes(load("data.format=voc", "data.on_unlabelled=background"))
    skipped = load("data.format=voc")
    assert "empty" not in as_scenes(skipped)
    assert skipped.problems[0].file.endswith("empty.png")


def test_background_images_alone_are_refused(tmp_path, load):
    write_voc(tmp_path, tmp_path, {name: ((64, 64), []) for name in "abc"})
    with pytest.raises(UserError, match="no objects, only background"):
        load()


def test_check_reports_counts_similar_classes_and_shared_images(tmp_path):
    box = GOOD[1]
    train = {"a": ((64, 64), [("stop sign", box), GOOD, GOOD]), "b": ((60, 64), [("StopSign", box)])}
    train["copy"] = (64, 64), [("owl", (30, 30, 50, 50))]
    write_devkit(tmp_path / "d", train=train, val={"c": train["copy"]}, test={"e": ((9, 9), [])})
    words = [
        ROOT / "configs/custom.yaml",
        f"data.root={tmp_path / 'd'}",
        "--out",
        tmp_path,
        "--json",
        tmp_path / "r.json",
    ]

    assert main(["check", *map(str, words)]) == 0

    report = json.loads((tmp_path / "r.json").read_text())
    counts = {use: (split["images"], split["boxes"]) for use, split in report["splits"].items()}
    assert counts == {"train": (2, 3), "val": (1, 1), "test": (1, 0)}
    assert report["splits"]["train"]["per_class"] == {"StopSign": 1, "owl": 0, "red": 1, "stop sign": 1}
    causes = " ".join(problem["cause"] for problem in report["problems"])
    for text in (
        "exact duplicate",
        "differ only in case or spacing",
        "'owl' is seen only in validation",
        "c.png",
    ):
        assert text in causes
    assert (tmp_path / "contact_sheet.jpg").exists()
