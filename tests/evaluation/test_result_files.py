import json
from dataclasses import replace

import numpy as np
import pytest

from frcnn.data.records import Split
from frcnn.evaluation.result_files import coco_results, devkit_files
from frcnn.evaluation.result_reader import read_results
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from tests.helpers import record, write

CLASSES = ["cat", "Cat", "../traffic_light"]
SPLIT = Split("VOC2007/test", [record([], id="000008"), record([], id="my photo")], [0, 5, 90])
RESULTS = [
    Instances(
        boxes=np.array([[0, 1.5, 10, 20], [3, 3, 4, 4]]),
        scores=np.array([0.75, 0.5]),
        labels=np.array([0, 2]),
    ),
    Instances(boxes=np.array([[5.0, 5, 9, 9]]), scores=np.array([0.25]), labels=np.array([1])),
]


def assert_same(results, expected):
    np.testing.assert_equal([each.columns() for each in results], [each.columns() for each in expected])


def test_devkit_files_count_pixels_from_one_and_read_back(tmp_path):
    for name, lines in devkit_files(SPLIT, RESULTS, CLASSES):
        write(tmp_path / name, "".join(lines))
    assert (tmp_path / "comp4_det_test_cat.txt").read_text() == "000008 0.75 1.0000 2.5000 10.0000 20.0000\n"
    assert len(list(tmp_path.glob("*.txt"))) == 3
    assert_same(read_results(tmp_path, SPLIT, CLASSES), RESULTS)


def test_coco_results_carry_the_original_ids_and_read_back(tmp_path):
    write(tmp_path / "r.json", "".join(coco_results(SPLIT, RESULTS, CLASSES)))
    rows = json.loads((tmp_path / "r.json").read_text())
    assert rows[1] == {
        "image_id": "000008",
        "category_id": 90,
        "category_name": CLASSES[2],
        "bbox": [3, 3, 1, 1],
        "score": 0.5,
    }
    assert_same(read_results(tmp_path / "r.json", SPLIT, CLASSES), RESULTS)


def test_one_result_file_is_read_without_the_files_beside_it(tmp_path):
    for name, lines in devkit_files(SPLIT, RESULTS, CLASSES):
        write(tmp_path / name, "".join(lines))
    cats = [result[result.labels == CLASSES.index("cat")] for result in RESULTS]
    assert_same(read_results(tmp_path / "comp4_det_test_cat.txt", SPLIT, CLASSES), cats)
    dota = write(tmp_path / "Task1_cat.txt", "000008 0.75 0 1.5 10 1.5 10 20 0 20")
    assert read_results(dota, SPLIT, CLASSES)[0].boxes.tolist() == [[0, 1.5, 10, 20]]
    coco = write(tmp_path / "cat.txt", "".join(coco_results(SPLIT, RESULTS, CLASSES)))
    assert_same(read_results(coco, SPLIT, CLASSES), RESULTS)
    with pytest.raises(UserError, match="is not named after a class"):
        read_results(write(tmp_path / "found.txt", "000008 0.5 1 1 2 2"), SPLIT, CLASSES)


def test_devkit_files_as_other_programs_write_them(tmp_path):
    write(tmp_path / "cat.txt", "\ufeff\r\n8\t7.5e-1  1 2.5 10 20 \r\n")
    assert read_results(tmp_path, SPLIT, CLASSES)[0].boxes.tolist() == [[0, 1.5, 10, 20]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("comp4_det_test_cat.txt", "\n9 0.5 1 1 2 2", "line 2: the image '9' is not in the scored split"),
        ("comp4_det_test_cat.txt", "000008 0.5 1 1 2", "six values"),
        ("comp4_det_test_cat.txt", "000008 nan 1 1 2 2", "not a number"),
        ("notes.txt", "", "no result file"),
        ("r.json", "{}", "not a list"),
        ("r.json", "[{", "malformed JSON"),
        ("r.json", '[{"image_id": 8, "category_id": 7, "bbox": [1, 1, 1, 1], "score": 1}]', "category_id 7"),
        ("r.json", "[[1, 2]]", "not a list"),
        ("r.json", '[{"image_id": 8, "category_id": 0, "bbox": [1, 1, 1, 1], "score": 1}', "JSON after 1"),
        (
            "r.json",
            '[{"image_id": 8, "category_id": 0, "bbox": [1, 1, 1, 1]}]',
            "detection 1: score is missing",
        ),
    ],
)
def test_bad_result_files_are_named(name, content, message, tmp_path):
    path = write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        read_results(path if name.endswith("json") else tmp_path, SPLIT, CLASSES)


def test_result_files_are_in_the_frame_of_labels_that_ignore_the_rotation(tmp_path):
    turned = replace(record([], size=(40, 30)), orientation=6, labelled_as_stored=True)
    split = Split("val", [turned], [1])
    found = [Instances(boxes=np.array([[0.0, 0, 10, 20]]), scores=np.array([0.5]), labels=np.array([0]))]
    path = write(tmp_path / "r.json", "".join(coco_results(split, found, ["a"])))
    assert json.loads(path.read_text())[0]["bbox"] == [0, 20, 20, 10]  # the top left was the bottom left
    assert_same(read_results(path, split, ["a"]), found)


BOX = [10, 10, 30, 30]


def labelled(ids, labels=(0, 1, 2), name="val"):
    return Split(name, [record([BOX], [label], id=image) for image, label in enumerate(labels)], ids)


def labels_read(path, split, classes="abc", numbering=None):
    return [each.labels.tolist() for each in read_results(path, split, list(classes), numbering)]


def coco_file(folder, *categories):
    rows = [
        {"image_id": image, "bbox": [10, 10, 20, 20], "score": 0.9, "segmentation": {"counts": ""}}
        | (category if isinstance(category, dict) else {"category_id": category})
        for image, category in enumerate(categories)
    ]
    return write(folder / "r.json", json.dumps(rows))


@pytest.mark.parametrize(
    ("ids", "written"),
    [([0, 1, 2], [1, 2, 3]), ([1, 2, 3], [0, 1, 2]), ([1, 5, 90], [0, 1, 2]), ([0, 4, 7], [1, 5, 8])],
)
def test_ids_that_cannot_be_the_datasets_are_read_by_the_numbering_that_fits(ids, written, tmp_path, caplog):
    assert labels_read(coco_file(tmp_path, *written), labelled(ids)) == [[0], [1], [2]]
    assert "They are read as" in caplog.text


def test_valid_ids_that_look_offset_stop_until_the_user_says(tmp_path):
    path, split = coco_file(tmp_path, 1, 2), labelled([0, 1, 2], labels=[0, 1])
    with pytest.raises(UserError, match=r"offset by 1.*--category-ids plus1"):
        labels_read(path, split)
    assert labels_read(path, split, numbering="plus1") == [[0], [1]]
    assert labels_read(path, split, numbering="dataset") == [[1], [2]]
    assert labels_read(coco_file(tmp_path, 1, 1), split) == [[1], [1]]  # a model's ordinary error


def test_names_win_over_ids_and_a_class_that_the_data_lacks_is_left_out(tmp_path, caplog):
    rows = [{"category_id": 0, "category_name": name} for name in ("C", "bird", "a")]
    assert labels_read(coco_file(tmp_path, *rows), labelled([0, 1, 2])) == [[2], [], [0]]
    assert "bird" in caplog.text


@pytest.mark.parametrize(
    "name",
    [
        "comp4_det_val_traffic_light.txt",
        "comp3_1f-2e_det_my_val_Traffic-Light.TXT",
        "det_test_trafficlight.txt",
        "traffic%20light.txt",
    ],
)
def test_a_devkit_file_finds_its_class_however_the_space_is_written(name, tmp_path):
    for file, image in ((name, 1), ("comp4_det_val_light.txt", 0)):
        write(tmp_path / file, f"{image} 0.9 11 11 30 30")
    split = labelled([1, 2], labels=[0, 1], name="my_val")
    assert labels_read(tmp_path, split, ["light", "traffic light"]) == [[0], [1]]


def test_a_devkit_file_of_no_class_stops_where_a_class_lacks_its_file(tmp_path):
    for name in ("car", "signal"):
        write(tmp_path / f"comp4_det_val_{name}.txt", "0 0.9 11 11 30 30")
    with pytest.raises(UserError, match="no file for 'light', and no class matches comp4_det_val_signal"):
        labels_read(tmp_path, labelled([1, 2], labels=[0, 1]), ["car", "light"])


@pytest.mark.parametrize(("encoding", "indent"), [("utf-8", None), ("utf-8-sig", 1), ("utf-16", None)])
def test_a_long_file_is_read_in_pieces_to_what_json_gives(encoding, indent, tmp_path, monkeypatch):
    monkeypatch.setattr("frcnn.evaluation.result_reader.CHUNK", 400)
    rows = [
        {"image_id": 0, "category_id": 1, "bbox": BOX, "score": i / 97, "note": '}, {"é]' * (i % 5)}
        for i in range(97)
    ]
    path = write(tmp_path / "r.json", json.dumps(rows, indent=indent, ensure_ascii=False).encode(encoding))
    (found,) = read_results(path, labelled([1], labels=[0]), ["a"])
    assert found.scores.tolist() == [row["score"] for row in rows]
    assert labels_read(write(path, " [ ]\n"), labelled([1], labels=[0]), "a") == [[]]
