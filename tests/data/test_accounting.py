"""Labels mean what their tool meant, and no split or class is replaced or lost in silence."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from frcnn.data.discovery import files
from frcnn.data.labels.audit import audit, brief_audit, full_audit
from frcnn.data.problems import brief_summary
from frcnn.predict import label_writers
from frcnn.utils.errors import UserError
from tests.data.exports import EXPORTS, cvat, labelme, tf_csv
from tests.helpers import (
    as_scenes,
    coco_document,
    scenes,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

TRAIN, VAL = scenes(4), scenes(2, seed=1, prefix="v")
CLASSES = "red\ngreen\nblue\n"


def yolo(folder, made):
    write_yolo(folder, folder, made)
    write(folder / "classes.txt", CLASSES)


def coco(folder, made):
    write_coco(folder, folder / "labels.json", made)


def voc(folder, made):
    write_voc(folder, folder, made)


WRITERS = {"yolo": yolo, "coco": coco, "voc": voc} | {
    name: lambda folder, made, export=EXPORTS[name]: (write_images(folder, made), export(folder, made))
    for name in ("cvat", "labelme", "labelstudio", "via", "csv", "kitti", "createml", "huggingface")
}


def only(made, *kinds):
    return {name: (size, [each for each in own if each[0] in kinds]) for name, (size, own) in made.items()}


def in_any_order(made):
    return {name: (size, sorted(own)) for name, (size, own) in made.items()}


def both(dataset):
    return as_scenes(dataset, "train"), as_scenes(dataset, "val")


@pytest.mark.parametrize("name", WRITERS)
def test_a_class_in_data_ignore_becomes_ignored_regions(name, tmp_path, load):
    WRITERS[name](tmp_path, TRAIN)
    dataset = load("data.ignore=[Blue]")
    assert (sorted(dataset.classes), as_scenes(dataset)) == (["green", "red"], only(TRAIN, "red", "green"))
    regions = {
        Path(each.path).stem: each.objects.ignore_boxes.round(3).tolist()
        for split in dataset.splits.values()
        for each in split.records
    }
    assert regions == {key: [list(box) for _, box in own] for key, (_, own) in only(TRAIN, "blue").items()}


@pytest.mark.parametrize("name", ["ignored regions", "ignore", "DontCare", "don't_care"])
def test_a_class_named_like_ignored_regions_gets_a_hint(name, tmp_path, load):
    voc(tmp_path, {key: (size, [*own, (name, (1, 1, 9, 9))]) for key, (size, own) in TRAIN.items()})
    assert "data.ignore=[" in brief_summary(load().problems)
    assert as_scenes(load(f"data.ignore=[{name}]")) == TRAIN


@pytest.mark.parametrize("name", ["cvat", "coco", "yolo", "voc"])
def test_images_that_were_never_labelled_are_counted_and_can_be_left_out(name, tmp_path, load):
    WRITERS[name](tmp_path, TRAIN | only(scenes(5, seed=2, prefix="frame")))
    summary = brief_summary(load().problems)
    assert "5 of the 9 images" in summary and "data.on_empty=skip" in summary
    assert as_scenes(load("data.on_empty=skip", "data.on_unlabelled=background")) == TRAIN


@pytest.mark.parametrize("name", ["yolo", "voc", "cvat"])
@pytest.mark.parametrize("as_list", [False, True])
def test_two_jobs_that_label_the_same_photos_for_other_classes_are_merged(name, as_list, tmp_path, load):
    for job, kinds in (("first", ["red"]), ("second", ["green", "blue"])):
        WRITERS[name](tmp_path / job, only(TRAIN, *kinds))
        write_images(tmp_path / job, TRAIN)
    dataset = load(*[f"data.root=[{tmp_path / 'first'},{tmp_path / 'second'}]"] * as_list)
    assert sum(len(split.records) for split in dataset.splits.values()) == 4
    assert in_any_order(as_scenes(dataset)) == in_any_order(TRAIN)
    assert "has no '" not in brief_summary(dataset.problems)


def test_copies_that_disagree_on_a_class_are_not_merged(tmp_path, load):
    first, more = [("red", (2, 2, 20, 20))], [("red", (30, 2, 50, 20)), ("blue", (2, 30, 20, 50))]
    for job, objects in (("v1", first), ("v2", first + more)):
        WRITERS["voc"](tmp_path / job, {name: (size, objects) for name, (size, _) in TRAIN.items()})
        write_images(tmp_path / job, TRAIN)
    with pytest.raises(UserError, match=r"(?s)another number of objects.*Remove the copy"):
        load(f"data.root=[{tmp_path / 'v1'},{tmp_path / 'v2'}]")


@pytest.mark.parametrize("name", ["voc", "yolo"])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_class_that_only_one_dataset_labels_is_reported(name, as_list, tmp_path, load):
    for place, made in (("old", only(TRAIN, "red")), ("new", only(scenes(4, seed=3, prefix="n"), "green"))):
        WRITERS[name](tmp_path / place, made)
        write(tmp_path / place / "data.yaml", "names: [red, green, blue]")
    dataset = load(*[f"data.root=[{tmp_path / 'old'},{tmp_path / 'new'}]"] * as_list)
    summary = brief_summary(dataset.problems)
    assert "'old' has no 'green'" in summary and "'new' has no 'red'" in summary


def test_label_studios_yolo_export_is_numbered_by_its_notes(tmp_path, load):
    write_yolo(tmp_path / "images", tmp_path / "labels", TRAIN)
    categories = [{"id": 2, "name": "blue"}, {"id": "1", "name": "green"}, {"id": 0, "name": "red"}]
    write(tmp_path / "notes.json", json.dumps({"categories": categories}))
    write(tmp_path / "classes.txt", "blue\ngreen\nred\n")
    assert as_scenes(load()) == TRAIN
    write(tmp_path / "data.yaml", "names: [blue, green, red]")
    with pytest.raises(UserError, match=r"'blue' in \S+data\.yaml, but 'red' in \S+notes\.json"):
        load()
    write(tmp_path / "notes.json", json.dumps({"categories": categories})[:-5])
    with pytest.raises(UserError, match=r"notes\.json.*malformed JSON"):
        load()


def test_label_studios_coco_export_gives_each_image_its_newest_annotation(tmp_path, load):
    write_images(tmp_path, TRAIN)
    document = coco_document(TRAIN | {"older": VAL["v0"]}) | {"info": {"contributor": "Label Studio"}}
    document["images"][-1]["file_name"] = "im0.png"
    write(tmp_path / "result.json", json.dumps(document))
    assert as_scenes(load()) == TRAIN


@pytest.mark.parametrize("name", ["yolo", "coco", "voc"])
@pytest.mark.parametrize("prefix", ["0a1b2c3d-", "73021948__"])
def test_labels_with_the_prefix_of_an_upload_find_the_original_photos(name, prefix, tmp_path, load):
    made = TRAIN | {"my photo (1)": VAL["v0"]}
    write_images(tmp_path / "photos", made)
    WRITERS[name](
        tmp_path / "export",
        {prefix + key: own for key, own in TRAIN.items()} | {f"{prefix}my_photo_1": VAL["v0"]},
    )
    for image in tmp_path.glob("export/*.png"):
        image.unlink()
    assert as_scenes(load()) == made


def test_a_date_is_not_taken_for_the_prefix_of_an_upload(tmp_path, load):
    coco(tmp_path, TRAIN | {"20240131-x": VAL["v0"]})
    (tmp_path / "20240131-x.png").rename(tmp_path / "x.png")
    with pytest.raises(UserError, match="no image matches"):
        load()


def test_visdrone(tmp_path, load):
    for split, made in (("train", TRAIN), ("val", VAL)):
        write_images(tmp_path / f"VisDrone2019-DET-{split}/images", made)
        for name in made:
            lines = "10,20,40,30,1,4,0,0\r\n1,2,8,6,0,0,0,0,\r\n"
            write(tmp_path / f"VisDrone2019-DET-{split}/annotations/{name}.txt", lines)
    dataset = load()
    assert (dataset.classes, as_scenes(dataset, "val")["v1"][1]) == (["car"], [("car", (10, 20, 50, 50))])
    assert dataset.splits["train"].records[0].objects.ignore_boxes.tolist() == [[1, 2, 9, 8]]
    one = write(tmp_path / "VisDrone2019-DET-val/annotations/v1.txt", "10\t20\t40\t30\t1.0\t4\t0\t0")
    write(tmp_path / "VisDrone2019-DET-train/annotations/im1.txt", one.read_text().replace("\t4\t", "\t44\t"))
    with pytest.raises(UserError, match=r"(?s)1 problem.*im1\.txt: line 1 is not in VisDrone's format"):
        load()


def test_cvat_for_video(tmp_path, load):
    def box(frame, outside=0):
        return f'<box frame="{frame}" outside="{outside}" xtl="{frame}" ytl="2" xbr="30" ybr="40"/>'

    def export(track):
        meta = "<start_frame>2</start_frame><stop_frame>8</stop_frame><frame_filter>step=2</frame_filter>"
        xml = f'<annotations><meta><task>{meta}</task></meta><track label="a">{track}</track></annotations>'
        write(tmp_path / "annotations.xml", xml)

    export(box(2) + box(4) + box(6, outside=1) + box(8))
    with pytest.raises(UserError, match="CVAT for images"):
        load()
    write_images(tmp_path / "images", {f"frame_00000{2 * n + 2}": TRAIN[f"im{n}"] for n in range(4)})
    assert {name[-1]: own for name, (_, own) in as_scenes(load()).items()} == {
        str(frame): [("a", (frame, 2, 30, 40))] * (frame != 6) for frame in (2, 4, 6, 8)
    }
    export(box(2) + box(8))
    with pytest.raises(UserError, match="only its key frames"):
        load()


@pytest.mark.parametrize(
    "content", ["", "\n", "exported on Monday\n", "filename,class,xmin,ymin,xmax,ymax\n"]
)
@pytest.mark.parametrize("pattern", ["{}_labels.csv", "cats_{}.csv", "{}/_annotations.csv"])
def test_a_training_file_without_labels_does_not_let_the_test_split_train(pattern, content, tmp_path, load):
    write_images(tmp_path, TRAIN | VAL)
    tf_csv(tmp_path, TRAIN)
    write(tmp_path / pattern.format("test"), (tmp_path / "labels.csv").read_text())
    (tmp_path / "labels.csv").unlink()
    write(tmp_path / pattern.format("train"), content)
    with pytest.raises(
        UserError, match=r"train\S*\.csv: is named like a split|training split 'train' has no"
    ):
        load()


@pytest.mark.parametrize("name", ["voc", "yolo"])
def test_an_empty_training_list_does_not_let_the_test_split_train(name, tmp_path, load):
    WRITERS[name](tmp_path / "obj", TRAIN)
    write(tmp_path / "test.txt", "".join(f"obj/{key}.png\n" for key in TRAIN))
    assert "has no training split" in brief_summary(load().problems)
    write(tmp_path / "train.txt", "")
    with pytest.raises(UserError, match=r"train\.txt is named like the training split.*data\.train=test"):
        load()
    assert as_scenes(load("data.train=test")) == TRAIN


def test_a_subfolder_selects_the_coco_files_in_it(tmp_path, load):
    dusk = scenes(3, seed=4)
    for place, made in (("sites/day", TRAIN), ("sites/dusk", dusk), ("night", VAL)):
        coco(tmp_path / place, made)
    assert both(load("data.train=day", "data.val=night")) == (TRAIN, VAL)
    assert len(load("data.train=sites/", "data.val=night").splits["train"].records) == 7
    with pytest.raises(UserError, match=r"Set data\.train from: .*'all'"):
        load()
    assert sum(len(split.records) for split in load("data.train=all").splits.values()) == 9


@pytest.mark.parametrize("name", ["voc", "yolo"])
def test_numbered_lists_a_holdout_on_request_and_missing_entries(name, tmp_path, load):
    WRITERS[name](tmp_path / "obj", TRAIN | VAL)
    for split, made in (("train3", TRAIN), ("test3", VAL)):
        write(tmp_path / f"{split}.txt", "".join(f"obj/{key}.png\n" for key in made))
    assert both(load()) == both(load("data.train=train3.txt")) == (TRAIN, VAL)
    write(tmp_path / "test4.txt", "obj/v0.png")
    with pytest.raises(UserError, match=r"from: 'test3', 'test4', 'train3', 'all'\. .*data\.val=holdout"):
        load()
    dataset = load("data.val=holdout")
    assert (dataset.held_out, as_scenes(dataset)) == (True, TRAIN)
    write(tmp_path / "test4.txt", "obj/v0.png\nobj/gone.png")
    with pytest.raises(UserError, match=r"(?s)gone.*data\.on_missing_image=skip"):
        load("data.val=test4")
    assert list(as_scenes(load("data.val=test4", "data.on_missing_image=skip"), "val")) == ["v0"]


def test_a_rename_applies_once_to_an_entry_that_two_splits_share(tmp_path, load):
    WRITERS["csv"](tmp_path, TRAIN)
    dataset = load("data.train=[all,labels.csv]", "data.rename={red: green, green: red}")
    assert [name for name, _ in as_scenes(dataset)["im0"][1]] == ["green", "red"]


def test_a_json_file_that_does_not_fit_in_memory_is_refused(tmp_path, load, monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    coco(tmp_path, TRAIN)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="too large for the free memory"):
        patch.setattr(files, "json", SimpleNamespace(loads=exhausted))
        load()
    os.truncate(tmp_path / "labels.json", 3 << 30)
    monkeypatch.setattr(files.psutil, "virtual_memory", lambda: SimpleNamespace(available=8 << 30))
    with pytest.raises(UserError, match=r"labels\.json: needs at least 9216 MiB of memory"):
        load()


def test_yolo_prelabels_have_a_val_entry_that_is_no_split(tmp_path, load):
    text = dict(label_writers.yolo(label_writers.Prelabels([], CLASSES.split(), "boxes")))["data.yaml"]
    assert yaml.safe_load(text).items() >= {"train": "images", "val": "images"}.items()
    write_yolo(tmp_path / "next/images", tmp_path / "next/labels", scenes(3, seed=5, prefix="n"))
    write(tmp_path / "next/data.yaml", text)
    for split, made in (("train", TRAIN), ("val", VAL)):
        write_images(tmp_path / "own" / split, made)
        labelme(tmp_path / "own" / split, made)
    assert as_scenes(load(), "val") == VAL
    assert load(f"data.root={tmp_path / 'next'}").held_out


def test_the_brief_audit_leaves_out_what_needs_no_decision(tmp_path, load):
    made = scenes(30)
    write_images(tmp_path, made)
    for number, (size, own) in enumerate(made.values()):
        own += [(f"kind{number}", (-0.0135, 1, 9, 9)), ("red", (-3, 1, 9, 9)), ("red", (size[1] - 5, 5) * 2)]
    cvat(tmp_path, made)
    report = audit(load())
    brief, full = brief_audit(report, [tmp_path]), full_audit(report)
    assert len(brief.splitlines()) <= 12 and str(tmp_path) not in brief
    assert "single point (and 29 more like it)" in brief and "outside" not in brief
    assert "reaches 3 px outside" in full and "0.0135" not in full
