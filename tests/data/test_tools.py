"""The labelling tools' own formats. Expected boxes are worked by hand."""

import base64
import json
import math
import zipfile

import numpy as np
import pytest

from frcnn.data.dataset import load_for_training
from frcnn.data.discovery import cache
from frcnn.evaluation.coco import coco_scores
from frcnn.evaluation.voc import judge
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from tests.data.exports import EXPORTS, cvat, labelme, labelstudio_task, tf_csv
from tests.helpers import (
    as_scenes,
    coco_document,
    random_boxes,
    record,
    scenes,
    settings,
    write,
    write_images,
    write_voc,
    write_yolo,
)

TRAIN, VAL = scenes(4), scenes(2, seed=1, prefix="other")
SIZE = (100, 200)


@pytest.fixture
def read(tmp_path, load):
    """The objects of a.png, and the notes, given the files that label it and b.png."""
    write_images(
        tmp_path, {"a": (SIZE, [("red", (0, 0, 50, 50))]), "b": (SIZE, [("blue", (90, 9, 190, 90))])}
    )

    def run(files, *overrides):
        for name, content in files.items():
            write(tmp_path / name, content if isinstance(content, str) else json.dumps(content))
        dataset = load("data.train=all", "data.val=all", *overrides)
        return as_scenes(dataset)["a"][1], " ".join(
            f"{each.cause} {each.action}" for each in dataset.problems
        )

    return run


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_with_splits_is_read_from_its_path(name, tmp_path, load):
    val = VAL | {"nothing": ((64, 64), [])}
    for split, made in (("train", TRAIN), ("valid", val)):
        write_images(tmp_path / split, made)
        EXPORTS[name](tmp_path / split, made)
    write(tmp_path / "notes.json", '{"categories": [{"id": 0, "name": "red"}]}')
    dataset = load()
    assert (dataset.format, dataset.problems) == (name.partition(" ")[0], [])
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (TRAIN, val)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_file_that_is_cut_short_is_named(name, tmp_path, load):
    write_images(tmp_path, TRAIN)
    EXPORTS[name](tmp_path, TRAIN)
    file = max(path for path in tmp_path.iterdir() if path.suffix != ".png")
    write(file, file.read_text().rstrip()[: -60 if name == "kitti" else -12])
    with pytest.raises(UserError, match=file.name):
        load()


def test_cvats_shapes(read):
    shapes = """
        <box label="a" xtl="40" ytl="45" xbr="80" ybr="55" rotation="90"><attribute name="x"/></box>
        <ellipse label="b" cx="100" cy="50" rx="40" ry="20" rotation="30"/>
        <mask label="c" rle="0, 200" left="5" top="6" width="10" height="20"/>
        <polygon label="d" points="1,9;8,2;5,12"/><tag label="night"/><points label="e" points="3,3"/>
        <skeleton label="f"><points label="1" points="3,3"/></skeleton><!-- a comment -->"""
    meta = "<meta><job><labels><label><name>z</name></label></labels></job></meta>"
    found, notes = read({"x.xml": f'<annotations>{meta}<image name="a">{shapes}</image></annotations>'})
    across, down = math.sqrt(1300), math.sqrt(700)
    assert found == [
        ("a", (55, 30, 65, 70)),
        ("b", pytest.approx((100 - across, 50 - down, 100 + across, 50 + down), abs=1e-3)),
        ("c", (5, 6, 15, 26)),
        ("d", (1, 2, 8, 12)),
    ]
    for words in (
        "1 rotated box",
        "1 ellipse",
        "1 mask",
        "1 polygon",
        "'night' tag",
        "'e' points",
        "'f' skeleton",
    ):
        assert words in notes


def test_a_cvat_projects_subsets_may_share_file_names(tmp_path, load):
    val = scenes(2, seed=1)
    texts = []
    for subset, made in (("Train", TRAIN), ("Validation", val)):
        write_images(tmp_path / "images" / subset, made)
        texts.append(cvat(tmp_path, made).read_text().replace("<image ", f'<image subset="{subset}" '))
    write(tmp_path / "annotations.xml", "".join(texts).replace("</annotations><annotations>", ""))
    dataset = load()
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (TRAIN, val)


def test_labelmes_shapes(read):
    shapes = [
        {"label": "a", "points": [[30, 40], [10, 20]], "shape_type": "rectangle"},
        {"label": "b", "points": [[50, 50], [53, 54]], "shape_type": "circle"},
        {"label": "c", "points": [[1, 9], [8, 2], [5, 12]]},
        {"label": "d", "points": [[1, 9], [8, 2]], "shape_type": "line"},
    ]
    found, notes = read({"a.json": {"shapes": shapes, "imagePath": "..\\old\\renamed.png"}})
    assert found == [("a", (10, 20, 30, 40)), ("b", (45, 45, 55, 55)), ("c", (1, 2, 8, 12))]
    assert "'d' line" in notes


def test_labelmes_embedded_images_stand_in_for_the_files(tmp_path, load):
    write_images(tmp_path, TRAIN)
    labelme(tmp_path, TRAIN)
    for image in tmp_path.glob("*.png"):
        document = json.loads(image.with_suffix(".json").read_text())
        document["imageData"] = base64.b64encode(image.read_bytes() + bytes(70_000)).decode()
        write(image.with_suffix(".json"), json.dumps(document, sort_keys=True))
        image.unlink()
    assert as_scenes(load()) == TRAIN
    assert {path.suffix for path in tmp_path.iterdir()} == {".json"}


def test_labelme_xml_has_deleted_objects_and_turned_boxes(read):
    def box(more):
        points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x in (40, 80) for y in (45, 55))
        return f"<object><name>a</name><type>bounding_box</type>{more}<polygon>{points}</polygon></object>"

    objects = box("<deleted>1</deleted>") + box("<attributes>kind=b, rotation=90.0</attributes>")
    assert read({"a.xml": f"<annotation>{objects}</annotation>"})[0] == [("a", (55, 30, 65, 70))]


def test_label_studios_shapes(read):
    def region(identity, **value):
        return {
            "id": identity,
            "from_name": "x",
            "original_width": 200,
            "original_height": 100,
            "value": value,
        }

    # 80,000 values of 8 bits, with lengths of 16 bits: 4,040 clear ones, 20 opaque ones and the rest clear.
    runs = "".join(
        f"100{length - 1:016b}{value:08b}" for length, value in [(4040, 0), (20, 255), *[(37970, 0)] * 2]
    )
    bits = f"{80000:032b}{7:05b}{'1111' * 4}{runs}".ljust(168, "0")
    result = [
        region("1", x=50, y=20, width=20, height=10, rotation=90, rectanglelabels=["a"]),
        region("2", x=50, y=50, radiusX=10, radiusY=10, rotation=90, ellipselabels=["b"]),
        region("3", points=[[1, 9], [8, 2], [5, 12]], polygonlabels=["c"]),
        region("4", x=10, y=10, width=10, height=10),
        region("4", x=10, y=10, width=10, height=10, labels=["d"]),
        region("5", format="rle", rle=[int(bits[i : i + 8], 2) for i in range(0, 168, 8)], brushlabels=["e"]),
        region("6", x=5, y=5, width=0.3, keypointlabels=["f"]),
        {"id": "7", "value": {"choices": ["day"]}},
        {"type": "relation", "from_id": "1", "to_id": "2"},
    ]
    found, notes = read({"x.json": [{"annotations": [{"result": result}], "data": {"img": "a.png"}}]})
    assert found == [
        ("a", (90, 20, 100, 60)),
        ("b", (90, 30, 110, 70)),
        ("c", (2, 2, 16, 12)),
        ("d", (20, 10, 40, 20)),
        ("e", (10, 5, 15, 6)),
    ]
    assert "'f' point" in notes


def test_label_studio_uses_the_newest_annotation_and_no_skipped_or_predicted_one(read):
    def annotation(name, **more):
        return labelstudio_task("", SIZE, [(name, (20, 10, 40, 20))])["annotations"][0] | more

    own = [annotation("new", updated_at="2"), annotation("old", updated_at="1")]
    own.append(annotation("skipped", updated_at="3", was_cancelled=True))
    tasks = [
        {"annotations": own, "data": {"image": "a.png"}},
        {"annotations": [], "predictions": [annotation("guess")], "data": {"image": "b.png"}},
    ]
    found, notes = read({"x.json": tasks})
    assert found == [("new", (20, 10, 40, 20))]
    assert "b.png was skipped or is not annotated" in notes


@pytest.mark.parametrize(
    ("written", "file"),
    [
        ("/data/upload/3/0a1b2c3d-my_photo_1.png", "my photo (1)"),
        ("/data/upload/3/0a1b2c3d-photo.png", "0a1b2c3d-photo"),
        ("/data/upload/photo_Ab3dE9z.png", "photo"),
        ("/data/local-files/?d=pictures%5Cmy%20photo.png", "my photo"),
        ("https://example.com/set/caf%C3%A9.png?token=a.jpg", "café"),
        ("s3://bucket/set/photo.png", "photo"),
    ],
)
def test_label_studios_paths_find_their_images(written, file, tmp_path, load):
    made = TRAIN | {file: VAL["other0"]}
    write_images(tmp_path / "pictures", made)
    tasks = [
        labelstudio_task(written if name == file else f"{name}.png", *scene) for name, scene in made.items()
    ]
    write(tmp_path / "project-1.json", json.dumps(tasks))
    assert as_scenes(load()) == made


def test_vias_class_is_found_among_the_attributes_or_asked_for(read):
    def export(*attributes):
        shape = {"name": "ellipse", "cx": 50, "cy": 50, "rx": 30, "ry": 10, "theta": math.pi / 2}
        regions = [
            {"shape_attributes": shape | {"cx": 50 + i}, "region_attributes": own}
            for i, own in enumerate(attributes)
        ]
        return {"x.json": {"a.png1": {"filename": "a.png", "regions": regions}}}

    def classes(*attributes, settings=()):
        return [name for name, _ in read(export(*attributes), *settings)[0]]

    assert read(export({}))[0] == [("object", (40, 20, 60, 80))]
    assert classes({"quality": "good", "Class": {"cat": True, "dog": False}}) == ["cat"]
    assert classes({"cat": "1", "dog": ""}, {"dog": "1"}) == ["cat", "dog"]
    with pytest.raises(UserError, match=r"(?s)name, type.*data\.class_attribute"):
        classes({"name": "Tom", "type": "cat"})
    assert classes({"name": "Tom", "type": "cat"}, settings=["data.class_attribute=type"]) == ["cat"]


def test_two_files_of_one_tool_must_agree(tmp_path, load):
    write_images(tmp_path, TRAIN)
    EXPORTS["via csv"](tmp_path, TRAIN)
    EXPORTS["via"](tmp_path, {name: (size, objects * 2) for name, (size, objects) in TRAIN.items()})
    assert [len(each.objects.boxes) for each in load().splits["train"].records] == [2, 2, 2]
    EXPORTS["via"](tmp_path, scenes(4, seed=5))
    with pytest.raises(UserError, match="has other labels in"):
        load()
    assert as_scenes(load("data.train=via.csv")) == TRAIN


@pytest.mark.parametrize(
    "text",
    [
        "Boxes of May\n\nYMax;X Min;label;y_min;x_max;Image\n40;10,0; a ;20;30;C:\\old\\a.png\n;;;;;\n",
        ",filename,class,width,height,xmin,ymin,xmax,ymax\r\n0,a.png,a,20,20,10,20,30,40\r\n",
        "image_id\tx1\ty1\tx2\ty2\tname\na\t.05\t.2\t.15\t.4\ta\n",
        "a.png,10,20,30,40,a\nb.png,,,,,\n",
    ],
)
def test_csv_columns(text, read):
    assert read({"x.csv": text})[0] == [("a", (10, 20, 30, 40))]


def test_a_csv_column_of_an_unknown_name_is_asked_for(read):
    files = {"x.csv": "filename,species,xmin,ymin,xmax,ymax\na.png,owl,10,20,30,40"}
    with pytest.raises(UserError, match=r"(?s)species.*data\.class_attribute"):
        read(files)
    assert read(files, "data.class_attribute=species")[0] == [("owl", (10, 20, 30, 40))]


def test_an_unknown_shape_does_not_become_background(read):
    with pytest.raises(UserError, match="unknown kind 'blob'"):
        read({"a.json": {"shapes": [{"label": "a", "points": [[1, 1], [9, 9]], "shape_type": "blob"}]}})


@pytest.mark.parametrize(
    "objects",
    [
        {"bbox": [[150, 60, 30, 20]], "categories": [1]},
        [{"bbox": [150, 60, 30, 20], "label": "dog"}],
        {"bbox": [[150, 60, 180, 80]], "category": [1]},
        {"bbox": [[0.75, 0.6, 0.15, 0.2]], "category": [1]},
    ],
)
def test_hugging_faces_objects_and_the_cards_names(objects, read):
    card = "---\n  dtype:\n    class_label:\n      names:\n        '0': cat\n        '1': dog\n---\n"
    files = {"metadata.jsonl": {"file_name": "a.png", "objects": objects}, "README.md": card}
    assert read(files)[0] == [("dog", (150, 60, 180, 80))]


def test_kitti_with_numbers_for_classes_is_not_yolo_and_a_polygon_of_seven_points_is(read):
    assert read({"a.txt": "2 0 0 0 10 20 30 40 0 0 0 0 0 0 0\n", "b.txt": ""})[0] == [("2", (10, 20, 30, 40))]
    assert read({"a.txt": "2 0 0 0 1 .5 1 .5 .5 1 .5 1 0 .5 0\n"})[0] == [("2", (0, 0, 200, 100))]


def test_kittis_dont_care_is_no_class_and_is_ignored_in_training(tmp_path, load):
    write_images(tmp_path, TRAIN)
    EXPORTS["kitti"](
        tmp_path, {name: (size, [*own, ("DontCare", (1, 2, 9, 8))]) for name, (size, own) in TRAIN.items()}
    )
    dataset = load()
    assert (dataset.classes, as_scenes(dataset)) == (["blue", "green", "red"], TRAIN)
    assert dataset.splits["train"].records[0].training_objects(True).ignore_boxes.tolist() == [[1, 2, 9, 8]]


@pytest.mark.parametrize("seed", range(3))
def test_dont_care_scores_as_a_crowd_of_every_class(seed):
    rng = np.random.default_rng(seed)
    boxes, regions = (random_boxes(rng, count, 100, 100, 10).double().numpy() for count in (6, 2))
    found = np.concatenate([boxes, random_boxes(rng, 40, 100, 100, 10).numpy()])
    result = Instances(boxes=found, scores=rng.random(46), labels=np.arange(46) % 2)
    plain = record(boxes, np.arange(6) % 2)
    ours = type(plain)(0, None, 100, 100, 1, plain.objects.replace(ignore_boxes=regions))
    crowds = record([*boxes, *regions.repeat(2, axis=0)], np.arange(10) % 2, crowd=range(6, 10))
    assert coco_scores([ours], [result], 2, 100) == coco_scores([crowds], [result], 2, 100)
    ignored = [judge(result, each.objects).ignored.tolist() for each in (ours, crowds, plain)]
    assert ignored[0] == ignored[1] != ignored[2]


@pytest.mark.parametrize("name", ["labelme", "labelme_xml", "kitti", "cvat"])
def test_one_stray_file_hides_nothing(name, tmp_path, load):
    write_images(tmp_path, TRAIN)
    EXPORTS[name](tmp_path, TRAIN)
    write_voc(tmp_path, tmp_path / "old", {"im0": TRAIN["im0"]})
    write(tmp_path / "results.csv", "filename,class,xmin,ymin,xmax,ymax,score\nim0.png,red,1,1,9,9,0.3\n")
    dataset = load()
    assert (dataset.format, as_scenes(dataset)) == (name, TRAIN)
    assert [each.file for each in dataset.problems] == [str(tmp_path / "old/im0.xml")]


def test_many_labels_without_images_are_no_stray_files(tmp_path, load):
    write_voc(tmp_path, tmp_path, TRAIN)
    labelme(tmp_path, VAL)
    with pytest.raises(UserError, match=r"labelme: other0\.json \(and 1 more"):
        load()


def test_labels_that_were_converted_are_read_once(tmp_path, load):
    write_voc(tmp_path, tmp_path, TRAIN)
    tf_csv(tmp_path, TRAIN)
    assert (load().format, load("data.format=csv").format) == ("voc", "csv")


def test_labels_in_a_file_for_the_whole_dataset_are_noticed(tmp_path, load):
    write_yolo(tmp_path, tmp_path, TRAIN)
    write(tmp_path / "classes.txt", "red\ngreen\nblue\n")
    write_images(tmp_path, VAL)
    write(tmp_path / "more.json", json.dumps(coco_document(VAL)))
    assert as_scenes(load()) == TRAIN | VAL
    with pytest.raises(UserError, match=r"more\.json, image other0\.png: holds labels that were not read"):
        load("data.format=yolo")
    write(tmp_path / "more.json", '[{"data_row": {"external_id": "other1.png"}}]')
    with pytest.raises(UserError, match=r"more\.json: holds labels that were not read, so other1\.png"):
        load()


def test_a_folder_without_readable_labels_is_described(tmp_path, load):
    write_images(tmp_path, TRAIN)
    write(tmp_path / "clip.json", '{"vid_list": []}')
    write(tmp_path / "export.zip", "")
    with pytest.raises(UserError, match=r"clip\.json: a project of VIA 3\n  export\.zip: a zip"):
        load()


def zipped(file, folder, rename=str, **more):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in filter(lambda path: path.is_file(), sorted(folder.rglob("*"))):
            archive.writestr(rename(path.relative_to(folder).as_posix()), path.read_bytes())
        for name, content in more.items():
            archive.writestr(name, content)
    return file


@pytest.mark.parametrize("rename", [str, "my task/{}".format, lambda name: f"top\\{name}".replace("/", "\\")])
def test_a_zip_is_unpacked_into_the_cache(rename, tmp_path):
    write_images(tmp_path / "source/images", TRAIN)
    cvat(tmp_path / "source", TRAIN)
    (tmp_path / "downloads").mkdir()
    file = zipped(
        tmp_path / "downloads/a.ZIP", tmp_path / "source", rename, **{"__MACOSX/._annotations.xml": "x"}
    )
    assert as_scenes(load_for_training(settings(f"data.root={file}"))) == TRAIN
    assert list(file.parent.iterdir()) == [file]
    cvat(tmp_path / "source", fewer := {name: TRAIN[name] for name in ("im0", "im1")})
    assert as_scenes(load_for_training(settings(f"data.root={zipped(file, tmp_path / 'source')}"))) == fewer


def test_a_bad_zip_is_refused(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    with pytest.raises(UserError, match="lies outside it"):
        cache.unpacked(zipped(tmp_path / "a.zip", source, **{"../a.txt": "x"}))
    with pytest.raises(UserError, match="cannot be unpacked"):
        cache.unpacked(write(tmp_path / "b.zip", (tmp_path / "a.zip").read_bytes()[:-9]))
    monkeypatch.setattr(cache, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(UserError, match="unpacks to 2 MiB in 1 files, and the limits are 1 MiB"):
        cache.unpacked(zipped(tmp_path / "c.zip", source, big=bytes(2 << 20)))


def test_labels_that_were_exported_alone_find_images_in_another_root(tmp_path):
    write_images(tmp_path / "photos", TRAIN)
    cvat(tmp_path / "task", TRAIN)
    file = zipped(tmp_path / "task.zip", tmp_path / "task")
    assert as_scenes(load_for_training(settings(f"data.root=[{file},{tmp_path / 'photos'}]"))) == TRAIN


def test_a_csv_with_two_possible_class_columns_asks_which(read):
    files = {"x.csv": "filename,type,name,xmin,ymin,xmax,ymax\na.png,rectangle,cat,10,20,30,40"}
    with pytest.raises(UserError, match=r"(?s)type and name.*data\.class_attribute"):
        read(files)
    assert read(files, "data.class_attribute=name")[0] == [("cat", (10, 20, 30, 40))]


def test_a_csvs_split_column_divides_the_images(tmp_path, load):
    write_images(tmp_path, TRAIN | VAL)
    rows = [
        f"{name}.png,{kind},{','.join(map(str, box))},{'test' if name in VAL else 'train'}"
        for name, (_, objects) in (TRAIN | VAL).items()
        for kind, box in objects
    ]
    write(tmp_path / "boxes.csv", "\n".join(["filename,class,xmin,ymin,xmax,ymax,split", *rows]))
    assert [as_scenes(load(), use) for use in ("train", "val")] == [TRAIN, VAL]


def test_coco_boxes_that_are_corners_are_read_so_or_refused(tmp_path, load):
    write_images(tmp_path, TRAIN)
    document = coco_document(TRAIN)
    for row in document["annotations"]:
        x, y, width, height = row["bbox"]
        row |= {"bbox": [x, y, x + width, y + height], "area": width * height}
    write(tmp_path / "instances.json", json.dumps(document))
    with pytest.raises(UserError, match="two corners"):
        load()
    document["annotations"] = [row | {"bbox_mode": 0} for row in document["annotations"]]
    write(tmp_path / "instances.json", json.dumps(document))
    assert as_scenes(load()) == TRAIN
