import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from frcnn.cli.main import main
from frcnn.data.dataset import load_for_audit
from frcnn.data.labels.audit import audit
from frcnn.data.splits import nearest
from frcnn.data.splits.duplicates import Images, groups, matches
from frcnn.data.splits.signatures import sign
from frcnn.utils.errors import UserError
from tests.helpers import COLORS, as_scenes, record, scenes, settings, voc_xml, write, write_voc

BOX = (20, 24, 68, 72)


def photo(seed, box=BOX, pan=0):
    """A red object on a ground of smooth random colours."""
    colors = np.random.default_rng(seed).integers(0, 256, (6, 12, 3), dtype=np.uint8)
    image = Image.fromarray(colors).resize((192, 96), Image.BICUBIC).crop((pan, 0, pan + 128, 96))
    ImageDraw.Draw(image).rectangle((*box[:2], box[2] - 1, box[3] - 1), (220, 40, 40))
    return image


def save(path, image, box=BOX, **options):
    write(path.with_suffix(".xml"), voc_xml(image.size[::-1], [("cat", box)], path.name))
    image.save(path, **options)
    return record([box], size=image.size[::-1], path=str(path))


def signed(records):
    return Images(records, sign(records))


def names(dataset, use):
    return sorted(as_scenes(dataset, use))


def test_a_copy_is_known_however_it_was_saved(tmp_path):
    known = signed([save(tmp_path / f"{seed}.png", photo(seed)) for seed in range(8)]).signatures
    copies = [
        save(tmp_path / "a.jpg", photo(0), quality=30),
        save(tmp_path / "b.webp", photo(1).resize((64, 48)), (10, 12, 34, 36)),
        save(tmp_path / "c.jpg", photo(2).resize((1280, 480)), (200, 120, 680, 360)),
        save(tmp_path / "d.png", ImageOps.mirror(photo(3)), (60, 24, 108, 72)),
        save(tmp_path / "e.jpg", photo(4).point(lambda level: level * 0.85)),
        save(tmp_path / "relabelled.jpg", photo(5), (70, 10, 120, 40)),
        save(tmp_path / "same_pixels.bmp", photo(6), (1, 1, 4, 4)),
        save(tmp_path / "other.jpg", photo(99)),
    ]
    assert matches(signed(copies), known) == {index: index for index in range(7)}


def test_the_quick_jpeg_decoder_gives_the_plain_thumbnail(tmp_path):
    quick = save(tmp_path / "a.jpg", photo(0).resize((1003, 797)))
    plain = replace(quick, path=str(shutil.copy(quick.path, tmp_path / "a.jfif")))
    first, second = sign([quick, plain])["luma"].astype(int)
    assert np.abs(first - second).max() <= 2


@pytest.mark.parametrize("ground", ["flat", "textured"])
def test_images_that_differ_only_in_where_a_small_object_lies_are_distinct(ground, tmp_path):
    records = []
    for step in range(12):
        image = Image.new("RGB", (640, 480), "grey") if ground == "flat" else photo(0).resize((640, 480))
        box = (400 + 4 * step, 50, 406 + 4 * step, 56)
        image.paste("white", box)
        records.append(save(tmp_path / f"{step}.jpg", image, box))
    assert len(groups(signed(records))) == 12
    copy = save(tmp_path / "copy.jpg", Image.open(records[5].path), (420, 50, 426, 56), quality=60)
    assert matches(signed([copy]), sign(records)) == {0: 5}


@pytest.mark.parametrize("shown_by", ["source names", "frame names", "pixels"])
def test_what_belongs_together_stays_on_one_side_of_the_holdout(shown_by, tmp_path, load):
    for clip in range(6):
        for frame in range(4):
            name = {
                "source names": f"{clip}_jpg.rf.{4 * clip + frame:032x}.jpg",
                "frame names": f"{clip}_frame_{frame}.jpg",
                "pixels": f"{clip}{frame}.jpg",
            }[shown_by]
            image = photo(clip, pan=2 * frame) if shown_by == "pixels" else photo(4 * clip + frame)
            save(tmp_path / name, image)
    for seed in range(3):
        dataset = load(f"seed={seed}")
        assert (len(names(dataset, "train")), len(names(dataset, "val"))) == (20, 4)
        assert len({name[0] for name in names(dataset, "val")}) == 1


def test_a_single_video_holds_out_its_end_and_trains_on_no_neighbour_of_it(tmp_path, load):
    for frame in range(30):
        save(tmp_path / f"{frame}.jpg", photo(0, pan=2 * frame))
    dataset = load()
    assert names(dataset, "val") == [str(frame) for frame in range(24, 30)]
    assert 18 <= max(map(int, names(dataset, "train"))) < 23


def test_a_copy_of_a_validation_image_is_named_and_not_trained_on(tmp_path, load):
    for seed, name in enumerate(["train/a", "train/b", "train/c", "val/x", "val/y"]):
        save(tmp_path / f"{name}.png", photo(seed))
    save(tmp_path / "train/copy.jpg", photo(3))
    assert (names(load(), "train"), names(load(), "val")) == (["a", "b", "c"], ["x", "y"])
    report = audit(load_for_audit(settings(f"data.root={tmp_path}")))
    assert report["shared_images"] == [
        {"train": f"{tmp_path}/train/copy.jpg", "val": f"{tmp_path}/val/x.png"}
    ]
    assert [problem["file"] for problem in report["problems"]] == [f"{tmp_path}/train/copy.jpg"]
    allowed = load("eval.allow_training_images=true").splits
    assert (len(allowed["train"].records), allowed["val"].trained_on) == (4, 1)


def test_a_validation_split_that_repeats_the_training_split_gives_way_to_a_holdout(tmp_path, load):
    for split in ("train", "val"):
        write_voc(tmp_path / split, tmp_path / split, scenes(10))
    dataset = load()
    assert (dataset.held_out, len(names(dataset, "train")), len(names(dataset, "val"))) == (True, 8, 2)
    on_purpose = load("data.train=train", "data.val=train").splits
    assert (len(on_purpose["train"].records), on_purpose["val"].trained_on) == (10, 10)


def test_copies_of_one_picture_still_train_and_their_score_is_marked(tmp_path, load):
    for number in range(5):
        save(tmp_path / f"{number}.png", photo(0))
    dataset = load()
    assert (len(dataset.splits["train"].records), dataset.splits["val"].trained_on) == (4, 1)


def test_the_forest_finds_what_a_full_search_finds():
    rng = np.random.default_rng(0)
    known = rng.standard_normal((3000, 32), np.float32)
    queries = known[:300] + 0.1 * rng.standard_normal((300, 32), np.float32)
    found = {tuple(pair) for pair in nearest.near_pairs(queries, known, 2, trees=6).tolist()}
    full = {
        (i, j) for i, query in enumerate(queries) for j in np.flatnonzero(((known - query) ** 2).sum(1) <= 4)
    }
    assert found == full == {(i, i) for i in range(300)}


@pytest.mark.parametrize("fault", ["no objects", "one image", "no images", "none"])
def test_check_fails_on_just_the_data_that_training_refuses(fault, tmp_path, load, tmp_path_factory):
    made = scenes(1 if fault == "one image" else 3)
    if fault == "no objects":
        made = {name: (size, []) for name, (size, _) in made.items()}
    write_voc(tmp_path, tmp_path, made)
    for image in tmp_path.glob("*.png") if fault == "no images" else ():
        image.unlink()
    out = tmp_path_factory.mktemp("check")
    status = main(["check", str(tmp_path), "--out", str(out / "sheet"), "--json", str(out / "r.json")])
    fatal = [each["cause"] for each in json.loads((out / "r.json").read_text())["problems"] if each["fatal"]]
    assert status == len(fatal) == (fault != "none")
    for cause in fatal:
        with pytest.raises(UserError, match=cause):
            load()


@pytest.mark.parametrize("with_val", [False, True])
def test_no_class_leaves_training_where_each_is_one_still_scene(with_val, tmp_path, load):
    rng = np.random.default_rng(0)
    for number in range(24):
        kind, pixels = ["red", "green"][number % 2], rng.integers(90, 130, (96, 128, 3), dtype=np.uint8)
        pixels[24:72, 20:68] = COLORS[kind]
        folder = tmp_path / ("val" if with_val and number >= 20 else "train")
        write(folder / f"{number}.xml", voc_xml((96, 128), [(kind, (20, 24, 68, 72))]))
        Image.fromarray(pixels).save(folder / f"{number}.png")
    dataset = load()
    counts = [
        np.bincount([each.objects.labels[0] for each in dataset.splits[use].records]).tolist()
        for use in ("train", "val")
    ]
    assert counts == [[10, 10], [2, 2]]
    assert (dataset.held_out, dataset.splits["val"].trained_on) == (not with_val, 4)


def test_a_grey_copy_is_known(tmp_path):
    originals = [save(tmp_path / f"{seed}.png", photo(seed)) for seed in range(3)]
    grey = save(tmp_path / "grey.jpg", photo(1).convert("L"))
    assert matches(signed([grey]), sign(originals)) == {0: 1}
