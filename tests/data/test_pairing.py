"""No label lands on another image, and no label or image is lost without a word."""

import cProfile
import json
import shutil

import pytest

from frcnn.data.dataset import load_annotations
from frcnn.utils.errors import UserError
from tests.data.exports import cvat, tf_csv
from tests.helpers import (
    as_scenes,
    coco_document,
    scenes,
    settings,
    voc_xml,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

MADE, NAMES = scenes(4), "names: [red, green, blue]\n"


def count(dataset):
    return sum(len(split.records) for split in dataset.splits.values())


@pytest.mark.parametrize("writer", [write_voc, write_yolo])
def test_labels_do_not_borrow_an_image_of_the_same_name_from_a_sibling_folder(writer, tmp_path, load):
    for place in ("day", "night"):
        writer(tmp_path / place, tmp_path / place, MADE)
    (tmp_path / "night/im1.png").unlink()
    with pytest.raises(UserError, match=r"night/im1\.\w+: no image matches"):
        load()
    assert count(load("data.on_missing_image=skip")) == 7


def test_a_coco_path_does_not_borrow_from_a_sibling_folder(tmp_path, load):
    write_images(tmp_path / "day", MADE)
    write_images(tmp_path / "night", scenes(1))
    write(
        tmp_path / "all.json", json.dumps(coco_document({"day/im0": MADE["im0"], "night/im1": MADE["im1"]}))
    )
    with pytest.raises(UserError, match=r"night/im1\.png: no image matches"):
        load()


def test_a_stale_filename_does_not_take_a_labelled_image(tmp_path, load):
    write_voc(tmp_path / "pictures", tmp_path / "xml", MADE)
    (tmp_path / "pictures/im2.png").unlink()
    write(tmp_path / "xml/im2.xml", voc_xml(*MADE["im2"], "im1.png"))
    with pytest.raises(UserError, match=r"im2\.xml: no image matches"):
        load()


def test_two_sets_of_labels_for_one_image_stop_the_run(tmp_path, load):
    write_voc(tmp_path / "images", tmp_path / "annotations", MADE)
    shutil.copytree(tmp_path / "annotations", tmp_path / "annotations_old")
    document = coco_document(MADE)
    document["images"].append(document["images"][0] | {"id": 99})
    write(tmp_path / "merged.json", json.dumps(document))
    with pytest.raises(UserError, match=r"labels \S+im0\.png, and so does"):
        load("data.format=voc")
    with pytest.raises(UserError, match=r"im0\.png: is listed twice, with different labels"):
        load("data.format=coco")


def test_two_images_for_one_label_file_stop_the_run(tmp_path, load):
    write_yolo(tmp_path, tmp_path, MADE)
    write_images(tmp_path, scenes(1), ".jpg")
    with pytest.raises(UserError, match=r"im0\.txt: could belong with"):
        load()


@pytest.mark.parametrize("writer", [write_voc, write_yolo])
def test_a_folder_of_negatives_is_counted_or_used(writer, tmp_path, load):
    writer(tmp_path / "pos", tmp_path / "pos", MADE)
    write_images(tmp_path / "neg", scenes(3, prefix="n"))
    assert any(each.file.endswith("neg") and "3 of its images" in each.cause for each in load().problems)
    assert count(load("data.on_unlabelled=background")) == 7


def test_yaml_paths_with_the_same_tail_are_different_folders(tmp_path, tmp_path_factory, load):
    extra = tmp_path_factory.mktemp("extra")
    for root, made in (
        (tmp_path, MADE),
        (extra, scenes(5, prefix="x")),
        (tmp_path / "aug", scenes(6, prefix="a")),
    ):
        write_yolo(root / "images/train", root / "labels/train", made)
    write(tmp_path / "data.yaml", f"train: [images/train, {extra}/images/train]\n{NAMES}")
    assert count(load()) == 9
    write(tmp_path / "data.yaml", f"path: aug\ntrain: images/train\n{NAMES}")
    assert count(load()) == 6
    write(tmp_path / "data.yaml", f"train: [images/train, lost/images/train]\n{NAMES}")
    with pytest.raises(UserError, match="lost/images/train does not exist"):
        load()


def test_a_damaged_validation_file_is_not_replaced_by_a_holdout(tmp_path, load):
    write_coco(tmp_path, tmp_path / "train.json", MADE)
    write(tmp_path / "val.json", "")
    with pytest.raises(UserError, match=r"val\.json: malformed"):
        load()


def test_a_class_folder_called_train_is_not_taken_for_a_split(tmp_path, load):
    for name in ("bus", "train"):
        write_voc(tmp_path / name, tmp_path / name, scenes(3, prefix=name))
    with pytest.raises(UserError, match=r"Set data\.train from: .*'all'"):
        load()
    assert count(load("data.train=all")) == 6


def test_a_list_says_which_subfolder_it_means(tmp_path, load):
    for place in "ab":
        write_voc(tmp_path / "JPEGImages" / place, tmp_path / "Annotations" / place, scenes(2))
    write(tmp_path / "ImageSets/Main/default.txt", "a/im0\na/im1\nb/im0\nb/im1")
    assert count(load()) == 4


def test_other_spellings_of_labels_and_their_files(tmp_path, load):
    made = {name: ((50, 100), [("red", (40, 20, 60, 30))]) for name in ("a b", "c")}
    write_images(tmp_path, made)
    write(tmp_path / "classes.txt", "red")
    for name, scene in made.items():
        write(tmp_path / f"{name}.png.txt", "0 .5 .5 .2 .2 .45 .45 2 .55 .55 1")
        wrapped = (
            voc_xml(*scene)
            .replace("<object>", "<objects><Object>")
            .replace("</object>", "</Object></objects>")
        )
        write(tmp_path / f"{name}.xml", wrapped)
    write(tmp_path / "result.json", json.dumps(coco_document(made)).replace("a b", "/data/?d=x/a%20b"))
    for name in ("yolo", "voc", "coco"):
        assert as_scenes(load(f"data.format={name}")) == made


def test_a_blank_line_among_class_names_is_ambiguous(tmp_path, load):
    write_yolo(tmp_path, tmp_path, MADE)
    write(tmp_path / "classes.txt", "red\n\nblue\nyellow\n")
    with pytest.raises(UserError, match="blank line"):
        load()


def write_cases(root, cases, layout):
    """Write folders that all use the same file names. The class of each box is its folder's name."""
    write_images(root, {"0": ((16, 16), [])})
    picture, everything = (root / "0.png").read_bytes(), {}
    (root / "0.png").unlink()
    for case in cases:
        made = {name: ((16, 16), [(case, (1, 1, 9, 9))]) for name in ("0001", "0002")}
        for name, scene in made.items():
            write(root / f"{case}/images/{name}.png", picture + case.encode())
            everything[f"{case}/images/{name}"] = scene
            if layout in ("voc", "voc list"):
                write(root / f"{case}/xml/{name}.xml", voc_xml(*scene))
            elif layout == "yolo":
                write(root / f"{case}/txt/{name}.txt", "0 .5 .5 .5 .5")
                write(root / f"{case}/classes.txt", case)
        if layout == "a file in each":
            cvat(root / case, made)
    if layout == "one file":
        tf_csv(root, everything)
    if layout == "voc list":
        write(root / "train.txt", "".join(f"{name}.png\n" for name in everything))
    return settings(f"data.root={root}")


@pytest.mark.parametrize("layout", ["voc", "voc list", "yolo", "a file in each", "one file"])
def test_folders_that_reuse_file_names_are_read_correctly_in_linear_time(layout, tmp_path):
    def calls(count):
        cases = [f"{first}/{second}" for first in range(2) for second in range(2)]
        config = write_cases(tmp_path / str(count), [*cases, *(f"case{n}" for n in range(count))], layout)
        with cProfile.Profile() as profile:
            dataset = load_annotations(config)
        records = dataset.splits["train"].records
        assert len(records) == 2 * (count + 4)
        for each in records:
            assert each.path.startswith(
                f"{tmp_path}/{count}/{dataset.classes[each.objects.labels[0]]}/images/"
            )
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # the first call also imports modules and compiles patterns
    assert calls(96) < 5.2 * calls(16)


def test_a_label_file_is_matched_with_the_folder_that_shares_its_words(tmp_path, load):
    for seed, camera in enumerate(("cam1", "cam2")):
        write_coco(
            tmp_path / camera / "images", tmp_path / f"labels/instances_{camera}.json", scenes(3, seed)
        )
    dataset = load("data.train=cam1", "data.val=cam2")
    assert [as_scenes(dataset, use) for use in ("train", "val")] == [scenes(3, 0), scenes(3, 1)]


def test_masks_and_previews_are_not_taken_for_the_images_and_a_tie_is_a_question(tmp_path, load):
    write_voc(tmp_path / "images", tmp_path / "xml", MADE)
    for place in ("masks", "preview"):
        write_images(tmp_path / place, MADE)
    assert all("/images/" in each.path for split in load().splits.values() for each in split.records)
    (tmp_path / "images").rename(tmp_path / "scans")
    with pytest.raises(UserError, match=r"could belong with preview/im0\.png or scans/im0\.png"):
        load()
    shutil.rmtree(tmp_path / "preview")
    (tmp_path / "scans/im1.png").unlink()
    with pytest.raises(UserError, match=r"im1\.xml: no image matches"):
        load()
