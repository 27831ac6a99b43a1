import json

import numpy as np
import pytest

from frcnn.data.records import Split
from frcnn.errors import UserError
from frcnn.evaluation.result_files import read_results, write_coco_results, write_devkit_files
from frcnn.evaluation.results import Result
from tests.helpers import record, write

CLASSES = ["cat", "Cat", "../traffic_light"]
SPLIT = Split("VOC2007/test", [record([], id="000008"), record([], id="my photo")], [0, 5, 90])
RESULTS = [
    Result(np.array([[0, 1.5, 10, 20], [3, 3, 4, 4]]), np.array([0.75, 0.5]), np.array([0, 2])),
    Result(np.array([[5.0, 5, 9, 9]]), np.array([0.25]), np.array([1])),
]


def test_devkit_files_count_pixels_from_one_and_read_back(tmp_path):
    write_devkit_files(tmp_path, SPLIT, RESULTS, CLASSES)
    assert (tmp_path / "comp4_det_test_cat.txt").read_text() == "000008 0.75 1.0000 2.5000 10.0000 20.0000\n"
    assert len(list(tmp_path.glob("*.txt"))) == 3
    np.testing.assert_equal(read_results(tmp_path, SPLIT, CLASSES), RESULTS)


def test_coco_results_carry_the_original_ids_and_read_back(tmp_path):
    write_coco_results(tmp_path / "r.json", SPLIT, RESULTS)
    rows = json.loads((tmp_path / "r.json").read_text())
    assert rows[1] == {"image_id": "000008", "category_id": 90, "bbox": [3, 3, 1, 1], "score": 0.5}
    np.testing.assert_equal(read_results(tmp_path / "r.json", SPLIT, CLASSES), RESULTS)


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
        ("r.json", '[{"image_id": 8, "category_id": 1}]', "detection 1: category_id 1"),
        ("r.json", '[{"image_id": 8, "category_id": 0, "bbox": [1, 1, 1, 1]}]', "score is missing"),
    ],
)
def test_bad_result_files_are_named(name, content, message, tmp_path):
    path = write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        read_results(path if name.endswith("json") else tmp_path, SPLIT, CLASSES)
