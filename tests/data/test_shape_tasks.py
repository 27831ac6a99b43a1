"""Reading labels for `task=masks` and `task=rotated`: the formats that exist for them, and faulty shapes."""

import json

import numpy as np
import pytest
from PIL import Image

from frcnn.data.dataset import load_annotations, load_for_audit
from frcnn.data.labels.audit import audit, brief_audit
from frcnn.data.splits.checksums import record_checksum
from frcnn.structures.masks import rasterise
from frcnn.utils.errors import UserError
from tests.drawn_shapes import encoded, rectangle
from tests.helpers import settings, voc_xml, write

SIZE = (40, 60)
DIAMOND = [[20, 5], [40, 25], [30, 35], [10, 15]]
TRIANGLE = [10, 10, 30, 10, 10, 30]


@pytest.fixture
def read(tmp_path):
    """Return a function that writes files, of which arrays become pictures, and reads the training split."""

    def run(files, *overrides):
        for name, content in files.items():
            path = write(tmp_path / name, content if isinstance(content, str) else "")
            if isinstance(content, dict):
                path.write_text(json.dumps(content))
            elif not isinstance(content, str):
                (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path)
        return load_annotations(settings(f"data.root={tmp_path}", *overrides))

    return run


def photo(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*SIZE, 3), np.uint8)


def ids(first=1, second=2, dtype=np.uint8):
    """A ring with a hole, and a bar."""
    values = np.zeros(SIZE, dtype)
    values[5:20, 5:20], values[25:30, 30:55] = first, second
    values[10:15, 10:15] = 0
    return values


def objects_of(dataset):
    (record,) = dataset.splits["train"].records
    return record.objects


def has_the_masks(objects):
    pixels = [rasterise(shape, (0, 0, *SIZE[::-1])) for shape in objects.shapes]
    boxes = [[5, 5, 20, 20], [30, 25, 55, 30]]
    return np.array_equal(pixels, [ids() == 1, ids() == 2]) and objects.boxes.tolist() == boxes


def coco(*rows):
    return {
        "images": [{"id": 1, "file_name": "a.png", "height": SIZE[0], "width": SIZE[1]}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20]} | row for row in rows],
        "categories": [{"id": 1, "name": "a"}],
    }


@pytest.mark.parametrize(
    ("text", "name", "difficult"),
    [
        (
            "imagesource:GoogleEarth\r\ngsd:null\r\n20 5 40 25 30 35 10 15 small-vehicle 1\r\n",
            "small-vehicle",
            True,
        ),
        ("20.0 5.0 10.0 15.0 30.0 35.0 4e1 25.0 tennis court 0", "tennis court", False),
        ("20, 5, 30, 35, 40, 25, 10, 15, ship", "ship", False),
        ("20\t5\t40\t25\t30\t35\t10\t15\t3\t2", "3", True),
    ],
)
def test_dota_with_corners_in_any_order(read, text, name, difficult):
    files = {"images/a.jpg": photo(), "labelTxt/a.txt": text}
    for task in ("boxes", "rotated"):
        dataset = read(files, f"task={task}", "data.difficult=train")
        objects = objects_of(dataset)
        assert (dataset.format, dataset.classes, objects.difficult.tolist()) == ("dota", [name], [difficult])
        assert objects.boxes.tolist() == [[10, 5, 40, 35]]
    assert objects.corners.tolist() == [objects.shapes[0].points.tolist()] == [DIAMOND]


def test_an_empty_dota_file_is_background_and_a_damaged_line_is_reported(read):
    files = {f"images/{name}.png": photo() for name in "ab"}
    files |= {"labelTxt/a.txt": "20 5 40 25 30 35 10 15 ship 0", "labelTxt/b.txt": ""}
    records = read(files, "task=rotated").splits["train"].records
    assert [record.objects.corners.shape for record in records] == [(1, 4, 2), (0, 4, 2)]
    with pytest.raises(UserError, match=r"b\.txt: line 2 is not in DOTA's format"):
        read({"labelTxt/b.txt": "gsd:1\n20 5 40 25 30 35 ship 0"})


def test_a_freehand_quadrilateral_is_kept_beside_its_rectangle(read):
    lines = [
        "20 5 40 25 30 35 12 16 a",
        "30 5 40 15 20 35 10 25 a",
        "20 5 40 25 30 35 10 15 a",
        "1 1 5 5 9 9 3 3 a",
    ]
    dataset = read({"a.png": photo(), "a.txt": "\n".join(lines)}, "task=rotated")
    objects = objects_of(dataset)
    assert objects.shapes[0].points[3].tolist() == [12, 16]
    assert (objects.corners[0].tolist(), objects.boxes[0].tolist()) == (DIAMOND, [10, 5, 40, 35])
    assert objects.usable.tolist() == [True, True, True, False]  # equal bounds make no duplicate
    assert any("lie on one line" in problem.cause for problem in dataset.problems)


@pytest.mark.parametrize("degrees", [0, 30, 150])
def test_rolabelimg_turns_clockwise_in_radians(read, degrees):
    box = f"<cx>30</cx><cy>20</cy><w>24</w><h>8</h><angle>{np.radians(degrees)}</angle>"
    xml = f"<annotation><object><name>a</name><robndbox>{box}</robndbox></object></annotation>"
    objects = objects_of(read({"a.png": photo(), "a.xml": xml}, "task=rotated"))
    np.testing.assert_allclose(objects.corners, [rectangle((30, 20), (24, 8), degrees)], atol=1e-6)


@pytest.mark.parametrize(
    ("image", "mask", "values"),
    [
        ("PNGImages/a.png", "PedMasks/a_mask.png", ids()),
        ("train/images/a.jpg", "train/masks/a.png", ids(128, 255)),
        ("images/train/a.png", "instance_labels/train/a.tif", ids(300, 4000, np.uint16)),
        ("a.png", "a_masks.png", np.stack([ids(0, 200), ids(9, 0), ids()], axis=2)),
    ],
)
def test_a_picture_of_ids_is_found_from_the_path_alone(read, image, mask, values, tmp_path):
    dataset = read({image: photo(), mask: values}, "task=masks")
    assert (dataset.format, dataset.classes) == ("instance_png", ["object"])
    assert dataset.splits["train"].records[0].path.endswith(image) and has_the_masks(objects_of(dataset))
    assert objects_of(dataset).areas.tolist() == [200, 125]
    checked = load_for_audit(settings(f"data.root={tmp_path}", "data.on_unlabelled=background"))
    assert sum(len(split.records) for split in checked.splits.values()) == 1  # a mask is no background image


def test_a_mask_of_classes_is_not_taken_for_a_mask_of_objects(read):
    files = {"images/a.png": photo(), "masks/a.png": ids(1, 1), "classes.txt": "background\ncell"}
    with pytest.raises(UserError, match=r"(?s)masks/a\.png: 1 of the 1 values .*data\.mask_values=classes"):
        read(files, "task=masks")
    dataset = read(files, "task=masks", "data.mask_values=classes")
    assert dataset.classes == ["cell"] and has_the_masks(objects_of(dataset))
    assert objects_of(read(files, "task=masks", "data.mask_values=objects")).areas.tolist() == [325]


@pytest.mark.parametrize(
    ("mask", "message"), [(ids()[:20], "60×20, but the image is 60×40"), (photo(1), "not a mask")]
)
def test_a_wrong_picture_of_ids_is_refused(read, load, mask, message):
    with pytest.raises(UserError, match=rf"masks/a\.png: .*{message}"):
        read({"images/a.png": photo(), "masks/a.png": mask}, "task=masks")
        load("task=masks")  # which also opens the images


def voc_files():
    values = ids()
    values[0] = 255
    drawn = [("ring", (4, 4, 21, 21)), ("bar", (30, 25, 55, 30))]
    return {
        "JPEGImages/a.jpg": photo(),
        "Annotations/a.xml": voc_xml(SIZE, drawn),
        "SegmentationObject/a.png": values,
        "SegmentationClass/a.png": ids(7, 3),
    }


def test_voc_takes_masks_and_splits_from_its_segmentation_folders(read):
    files = voc_files() | {
        "JPEGImages/b.jpg": photo(1),
        "Annotations/b.xml": voc_xml(SIZE, [("bar", (1, 1, 9, 9))]),
    }
    files |= {"ImageSets/Main/train.txt": "a\nb", "ImageSets/Segmentation/train.txt": "a"}
    objects = objects_of(read(files, "task=masks"))
    assert has_the_masks(objects) and objects.labels.tolist() == [1, 0]
    plain = read(files)
    assert [each.objects.boxes[0].tolist() for each in plain.splits["train"].records] == [
        [4, 4, 21, 21],
        [1, 1, 9, 9],
    ]
    assert "2 masks" in plain.hint


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (ids(1, 3), "has 2 objects, but .* has the id 3"),
        (ids(2, 1), "lies outside that box"),
        (ids()[:30], "is 60×30"),
    ],
)
def test_voc_masks_that_do_not_fit_the_xml_are_refused(read, mask, message):
    files = voc_files() | {"SegmentationObject/a.png": mask}
    assert len(objects_of(read(files))) == 2
    with pytest.raises(UserError, match=rf"a\.xml: .*{message}"):
        read(files, "task=masks")


def test_voc_masks_without_xml_take_their_classes_from_the_class_masks(read):
    files = voc_files() | {"class_names.txt": "_background_\n1\n2\nbar\n4\n5\n6\nring"}
    del files["Annotations/a.xml"]
    dataset = read(files, "task=masks")
    assert [dataset.classes[label] for label in objects_of(dataset).labels] == ["ring", "bar"]
    colored = {  # as CVAT exports them
        "SegmentationObject/a.png": np.stack([ids(128, 0), ids(0, 128), ids(0, 0)], axis=2),
        "SegmentationClass/a.png": np.stack([ids(250, 1), ids(50, 2), ids(83, 3)], axis=2),
        "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\nnut:250,50,83::\nbolt:1,2,3::",
    }
    dataset = read(colored, "task=masks")
    assert [dataset.classes[label] for label in objects_of(dataset).labels] == ["nut", "bolt"]
    assert has_the_masks(objects_of(dataset))


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([[10, 10, 30, 10, 10]], "an x and a y for each point"),
        ([[10, 10, 30, "x", 10, 30]], "an x and a y for each point"),
        ([[10, 10, 30, 30]], "no part with at least 3 points"),
        ([[0.1, 0.1, 0.5, 0.1, 0.1, 0.5]], "lies outside that box"),
        ([[10, 10, 1e9, 10, 10, 30]], "far larger than the image"),
        ("polygon", "an x and a y for each point"),
        ({"size": SIZE, "counts": "not rle!"}, "not a valid run-length encoding"),
        ({"size": SIZE, "counts": [5, 5]}, "do not fill its size"),
        (encoded(np.ones((60, 40), bool)), "is 40×60, but the image is 60×40"),
    ],
)
def test_a_faulty_shape_stops_only_the_tasks_that_need_it(read, segmentation, message):
    files = {"a.png": photo(), "x.json": coco({"segmentation": segmentation}, {"segmentation": [TRIANGLE]})}
    assert objects_of(read(files)).shapes is None
    for task in ("masks", "rotated"):
        with pytest.raises(
            UserError, match=rf"x\.json, image a\.png: .* 'a' box \(10, 10, 30, 30\) .*{message}"
        ):
            read(files, f"task={task}")
    assert list(map(bool, objects_of(read(files, "task=masks", "data.on_bad_shape=box")).shapes)) == [
        False,
        True,
    ]


def test_a_mask_of_another_size_can_be_stretched_over_its_image(read):
    row = {"segmentation": encoded(np.ones((20, 30), bool))}
    objects = objects_of(
        read({"a.png": photo(), "x.json": coco(row)}, "task=masks", "data.on_size_mismatch=rescale")
    )
    assert objects.areas.tolist() == [40 * 60]


def test_objects_with_only_a_box_are_counted_and_a_dataset_of_them_is_refused(read):
    bare = [{"bbox": [1, 1, 5, 5]}, {"bbox": [2, 2, 5, 5], "segmentation": [[]]}]
    dataset = read({"a.png": photo(), "x.json": coco({"segmentation": [TRIANGLE]}, *bare)}, "task=masks")
    assert [each.cause for each in dataset.problems] == ["2 of the 3 objects of 'x' have no mask or polygon"]
    assert (audit(dataset)["splits"]["train"]["with_shape"], dataset.hint) == (1, "")
    for task in ("masks", "rotated"):
        with pytest.raises(UserError, match=f"(?s)which task={task} needs.*task=boxes"):
            read({"x.json": coco(*bare)}, f"task={task}")


def test_a_rotated_box_is_no_mask_but_a_yolo_quadrilateral_is(read, tmp_path):
    with pytest.raises(UserError, match="has no mask or polygon"):
        read({"a.png": photo(), "a.txt": "20 5 40 25 30 35 10 15 ship 0"}, "task=masks")
    assert objects_of(read({"a.txt": "0 0 0 .5 0 .5 .5 0 .5"}, "task=masks")).areas.tolist() == [600]


def test_the_summary_of_boxes_says_that_there_are_shapes(read):
    rows = {"segmentation": [TRIANGLE]}, {"attributes": {"rotation": 30}}
    summary = brief_audit(audit(read({"a.png": photo(), "x.json": coco(*rows)})))
    assert "1 mask and 1 rotated box" in summary and "task=masks or task=rotated" in summary
    assert not read({"x.json": coco({})}).hint


def test_masks_in_a_second_root_replace_the_same_boxes(read, tmp_path):
    files = {
        "old/a.png": photo(),
        "old/train.json": coco({}),
        "new/train.json": coco({"segmentation": [TRIANGLE]}),
    }
    roots = f"data.root=[{tmp_path / 'old'},{tmp_path / 'new'}]"
    assert objects_of(read(files, roots, "task=masks")).shapes[0].parts[0].ravel().tolist() == TRIANGLE
    with pytest.raises(UserError, match="and so does"):
        read({"old/train.json": coco({"bbox": [1, 1, 5, 5]})}, roots, "task=masks")


def test_an_edited_polygon_changes_the_checksum_of_its_record(read):
    def checksum(polygon, task):
        files = {"a.png": photo(), "x.json": coco({"segmentation": [polygon], "area": 200})}
        return record_checksum(read(files, f"task={task}").splits["train"].records[0])

    other = [*TRIANGLE[:4], 30, 30]
    assert checksum(TRIANGLE, "masks") != checksum(other, "masks")
    assert checksum(TRIANGLE, "boxes") == checksum(other, "boxes")
