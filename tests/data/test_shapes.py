"""Every reader keeps the shape that was drawn. The expected shapes are worked out by hand."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from frcnn.data.dataset import load_annotations
from frcnn.structures.shapes import Corners, Mask, Polygons
from tests.data.exports import EXPORTS
from tests.drawn_shapes import decoded, encoded
from tests.helpers import scenes, settings, write, write_images

TRIANGLE = [[10, 20], [50, 20], [30, 60]]
TURNED = [[65, 30], [65, 70], [55, 70], [55, 30]]  # the box 40, 45, 80, 55 after a quarter turn
AS_DRAWN = "augment.rotation=1"  # boxes then keep every shape, and no task changes one
ELL = [(5, 6), (5, 7), (6, 7), (7, 7)]  # the x and y of a mask's pixels


@pytest.fixture
def read(tmp_path):
    """Return a function that writes label files for the 200×100 image a.png, and returns its objects."""
    write_images(tmp_path, {"a": ((100, 200), [])})

    def run(files, *overrides):
        for name, content in files.items():
            write(tmp_path / name, content if isinstance(content, str | bytes) else json.dumps(content))
        config = settings(f"data.root={tmp_path}", *overrides or [AS_DRAWN])
        (record,) = load_annotations(config).splits["train"].records
        return record.objects

    return run


def points(shape):
    """Return a shape's type and its vertices, or for a mask the image pixels that it covers."""
    if isinstance(shape, Mask):
        rows, columns = decoded(dict(shape.rle)).nonzero()
        centres = shape.placement.move_points(np.stack([columns, rows], axis=1) + 0.5)
        return Mask, sorted(map(tuple, np.floor(centres).astype(int).tolist()))
    if isinstance(shape, Corners):
        return Corners, shape.points.round(3).tolist()
    return shape and (Polygons, [part.round(3).tolist() for part in shape.parts])


def ell_pixels():
    pixels = np.zeros((100, 200), np.uint8)
    pixels[tuple(np.transpose(ELL))[::-1]] = 255
    return pixels


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def coco(*rows, size=(100, 200)):
    return {
        "images": [{"id": 1, "file_name": "a.png", "height": size[0], "width": size[1]}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [40, 45, 40, 10]} | row for row in rows],
        "categories": [{"id": 1, "name": "a"}],
    }


@pytest.mark.parametrize("name", EXPORTS)
def test_an_image_with_only_boxes_has_no_shapes(name, tmp_path):
    write_images(tmp_path, scenes(1))
    EXPORTS[name](tmp_path, scenes(1))
    assert (
        load_annotations(settings(f"data.root={tmp_path}", AS_DRAWN))
        .splits["train"]
        .records[0]
        .objects.shapes
        is None
    )


def test_coco(read):
    compressed = encoded(ell_pixels() > 0)["counts"]
    objects = read(
        {
            "x.json": coco(
                {"segmentation": [np.ravel(TRIANGLE).tolist(), [0, 0, 1, 0, 1, 1]]},
                {"segmentation": {"size": [100, 200], "counts": compressed}, "bbox": [5, 6, 3, 2]},
                {"segmentation": {"size": [100, 200], "counts": [506, 2, 99, 1, 99, 1, 19292]}, "bbox": None},
                {"attributes": {"rotation": 90}},
                {"segmentation": [[1, 2, 3]]},
                {"segmentation": {"size": [100, 200], "counts": [1, 2]}},
                {"segmentation": []},
            )
        }
    )
    assert list(map(points, objects.shapes)) == [
        (Polygons, [TRIANGLE, [[0, 0], [1, 0], [1, 1]]]),
        *[(Mask, ELL)] * 2,
        (Corners, TURNED),
        *[None] * 3,
    ]


def test_yolo_polygons_and_rotated_boxes(read):
    anticlockwise = "0 .325 .3 .275 .3 .275 .7 .325 .7"
    assert points(read({"a.txt": anticlockwise}, "task=rotated").shapes[0]) == (Corners, TURNED)
    square, triangle, box = read({"a.txt": f"{anticlockwise}\n0 .05 .2 .25 .2 .15 .6\n0 .5 .5 .1 .1"}).shapes
    assert (type(square), points(triangle), box) == (Polygons, (Polygons, [TRIANGLE]), None)


def test_labelme(read):
    mask = base64.b64encode(png(ell_pixels()[6:8, 5:8])).decode()
    shapes = [
        {"label": "a", "points": TRIANGLE},
        {"label": "a", "points": TURNED, "shape_type": "oriented_rectangle"},
        {"label": "a", "points": [[5, 6], [7, 7]], "shape_type": "mask", "mask": mask},
        {"label": "a", "points": [[50, 50], [53, 54]], "shape_type": "circle"},
    ]
    *exact, circle = read({"a.json": {"shapes": shapes}}).shapes
    assert list(map(points, exact)) == [(Polygons, [TRIANGLE]), (Corners, TURNED), (Mask, ELL)]
    assert np.allclose(np.linalg.norm(circle.parts[0] - 50, axis=1), 5)


def test_polygons_of_one_class_and_group_are_one_object(read):
    moved = np.add(TRIANGLE, 30).tolist()
    drawn = [
        ("a", TRIANGLE, 0),
        ("b", TRIANGLE, 0),
        ("a", moved, 0),
        ("a", moved, None),
        ("a", TRIANGLE, None),
    ]
    objects = read({"a.json": {"shapes": [{"label": n, "points": p, "group_id": g} for n, p, g in drawn]}})
    assert (objects.labels.tolist(), objects.boxes[0].tolist()) == ([0, 1, 0, 0], [10, 20, 80, 90])
    assert points(objects.shapes[0]) == (Polygons, [TRIANGLE, moved])


def test_cvat(read):
    shapes = """
        <polygon label="a" points="10,20;50,20;30,60" group_id="2"/>
        <polygon label="a" points="0,0;1,0;1,1" group_id="2"/>
        <box label="a" xtl="40" ytl="45" xbr="80" ybr="55" rotation="90"/>
        <mask label="a" rle="0, 1, 2, 3" left="5" top="6" width="3" height="2"/>"""
    objects = read({"x.xml": f'<annotations><image name="a.png">{shapes}</image></annotations>'})
    assert list(map(points, objects.shapes)) == [
        (Polygons, [TRIANGLE, [[0, 0], [1, 0], [1, 1]]]),
        (Corners, TURNED),
        (Mask, ELL),
    ]


def test_labelme_xml(read):
    outline = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in TRIANGLE)
    box = "<box><xmin>5</xmin><ymin>6</ymin><xmax>8</xmax><ymax>8</ymax></box>"
    drawn = (f"<polygon>{outline}</polygon>", f"<segm><mask>m.png</mask>{box}</segm>")
    xml = "".join(f"<object><name>a</name>{each}</object>" for each in drawn)
    objects = read({"a.xml": f"<annotation>{xml}</annotation>", "Masks/m.png": png(ell_pixels())})
    assert list(map(points, objects.shapes)) == [(Polygons, [TRIANGLE]), (Mask, ELL)]


def test_via(read):
    shape = {"name": "polygon", "all_points_x": [10, 50, 30], "all_points_y": [20, 20, 60]}
    objects = read({"x.json": {"a": {"filename": "a.png", "regions": [{"shape_attributes": shape}]}}})
    assert points(objects.shapes[0]) == (Polygons, [TRIANGLE])


def test_label_studio(read):
    # 80,000 values of 8 bits, with lengths of 16 bits: 4,040 clear ones, 8 opaque ones and the rest clear.
    runs = "".join(
        f"100{count - 1:016b}{value:08b}" for count, value in [(4040, 0), (8, 255), *[(37976, 0)] * 2]
    )
    bits = f"{80000:032b}{7:05b}{'1111' * 4}{runs}".ljust(168, "0")
    values = [
        {"points": [[5, 20], [25, 20], [15, 60]]},
        {"x": 32.5, "y": 30, "width": 20, "height": 10, "rotation": 90},
        {"rle": [int(bits[i : i + 8], 2) for i in range(0, 168, 8)]},
    ]
    result = [{"original_width": 200, "original_height": 100, "value": value} for value in values]
    objects = read({"x.json": [{"annotations": [{"result": result}], "data": {"image": "a.png"}}]})
    assert list(map(points, objects.shapes)) == [
        (Polygons, [TRIANGLE]),
        (Corners, TURNED),
        (Mask, [(10, 5), (11, 5)]),
    ]


@pytest.mark.parametrize(
    ("orientation", "recorded", "expected"),
    [(1, (200, 400), [[5, 10], [25, 10], [15, 30]]), (6, (100, 200), [[80, 10], [80, 50], [40, 30]])],
)
def test_shapes_are_rescaled_and_rotated_with_their_boxes(orientation, recorded, expected, tmp_path, load):
    exif = Image.Exif()
    exif[274] = orientation
    Image.new("RGB", (200, 100)).save(tmp_path / "a.jpg", exif=exif)
    write(
        tmp_path / "x.json", json.dumps(coco({"segmentation": [np.ravel(TRIANGLE).tolist()]}, size=recorded))
    )
    (record,) = (
        load("data.train=x", "data.val=x", "data.on_size_mismatch=rescale", "task=masks")
        .splits["train"]
        .records
    )
    assert points(record.objects.shapes[0]) == (Polygons, [expected])
