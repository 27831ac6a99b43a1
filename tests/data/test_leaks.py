import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from frcnn.cli.main import main
from frcnn.data.dataset import load_for_audit
from frcnn.data.labels.audit import audit
from frcnn.data.splits import nearest
from frcnn.data.splits.copies import copy_pairs
from frcnn.data.splits.look_alikes import look_alike_pairs
from frcnn.data.splits.signatures import sign
from frcnn.evaluation.leaks import leak_note
from frcnn.evaluation.metrics import score
from frcnn.utils.errors import UserError
from tests.helpers import COLORS, as_scenes, paint, record, scenes, settings, voc_xml, write, write_voc

BOX = (20, 24, 68, 72)


def photo(seed, box=BOX, pan=0):
    """A red object on a ground of smooth random colours."""
    colors = np.random.default_rng(seed).integers(0, 256, (6, 12, 3), dtype=np.uint8)
    image = Image.fromarray(colors).resize((192, 96), Image.BICUBIC).crop((pan, 0, pan + 128, 96))
    ImageDraw.Draw(image).rectangle((*box[:2], box[2] - 1, box[3] - 1), (220, 40, 40))
    return image


def flight(seed, frame, step=0.12):
    """A frame from a camera that moves over a detailed ground by `step` of its width each frame."""
    colors = np.random.default_rng(seed).integers(0, 256, (12, 120, 3), dtype=np.uint8)
    x = round(frame * step * 128)
    return Image.fromarray(colors).resize((960, 96), Image.BICUBIC).crop((x, 0, x + 128, 96))


def shot(seed, objects=()):
    """One exposure of a fixed camera, with sensor noise of its own."""
    pixels = np.array(flight(0, 0))
    for name, (x1, y1, x2, y2) in objects:
        pixels[y1:y2, x1:x2] = COLORS[name]
    noisy = pixels + np.random.default_rng(seed).normal(0, 2, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def save(path, image, box=BOX, objects=None, **options):
    objects = [("cat", box)] if objects is None else objects
    write(path.with_suffix(".xml"), voc_xml(image.size[::-1], objects, path.name))
    image.save(path, **options)
    return record([box for _, box in objects], size=image.size[::-1], path=str(path))


def copies_among(records, known):
    return dict(copy_pairs(sign(records), sign(known)).tolist())


def sizes(dataset):
    return len(dataset.splits["train"].records), len(dataset.splits["val"].records)


def names(dataset, use):
    return sorted(as_scenes(dataset, use))


def test_a_copy_is_known_however_it_was_saved(tmp_path):
    known = [save(tmp_path / f"{seed}.{'png' if seed < 7 else 'jpg'}", photo(seed)) for seed in range(9)]
    copies = [
        save(tmp_path / "a.jpg", photo(0), quality=30),
        save(tmp_path / "b.webp", photo(1).resize((64, 48)), (10, 12, 34, 36)),
        save(tmp_path / "c.jpg", photo(2).resize((1280, 480)), (200, 120, 680, 360)),
        save(tmp_path / "d.png", ImageOps.mirror(photo(3)), (60, 24, 108, 72)),
        save(tmp_path / "grey.png", photo(4).convert("L")),
        save(tmp_path / "relabelled.jpg", photo(5), (70, 10, 120, 40)),
        save(tmp_path / "same_pixels.bmp", photo(6), (1, 1, 4, 4)),
        save(tmp_path / "same_quality.jpg", Image.open(known[7].path)),
        save(tmp_path / "lower_quality.jpg", Image.open(known[8].path), quality=60),
        save(tmp_path / "other.jpg", photo(99)),
    ]
    assert copies_among(copies, known) == {index: index for index in range(9)}


@pytest.mark.parametrize("ground", ["flat", "textured"])
def test_images_that_differ_only_in_where_a_small_object_lies_are_distinct(ground, tmp_path):
    records = []
    for step in range(12):
        image = Image.new("RGB", (640, 480), "grey") if ground == "flat" else photo(0).resize((640, 480))
        box = (400 + 4 * step, 50, 406 + 4 * step, 56)
        image.paste("white", box)
        records.append(save(tmp_path / f"{step}.jpg", image, box))
    assert copy_pairs(sign(records), sign(records)).tolist() == [[index, index] for index in range(12)]
    copy = save(tmp_path / "copy.jpg", Image.open(records[5].path), (420, 50, 426, 56), quality=60)
    assert copies_among([copy], records) == {0: 5}


def test_objects_in_mirrored_places_on_a_plain_ground_are_not_copies(tmp_path):
    left, right = ([("red", (x, 30, x + 12, 46))] for x in (10, 74))
    first, second = (
        save(tmp_path / f"{name}.png", paint((64, 96), objects), objects=objects)
        for name, objects in (("a", left), ("b", right))
    )
    assert copies_among([first], [second]) == {}


@pytest.mark.parametrize(("suffix", "val_quality"), [(".jpg", 90), (".jpg", 70), (".png", 90)])
def test_a_fixed_cameras_shots_keep_their_split_and_are_counted(suffix, val_quality, tmp_path, load):
    """Half are flawless parts. In the others, each place holds another class in validation."""
    for number in range(18):
        split, x = "val" if number >= 12 else "train", 10 + 16 * (number % 6)
        kind = ["red", "green", "blue"][number // 6]
        objects = [(kind, (x, 40, x + 8, 48))] * (number % 2)
        quality = val_quality if split == "val" else 90
        save(tmp_path / split / f"{number}{suffix}", shot(number, objects), objects=objects, quality=quality)
    val = (dataset := load()).splits["val"]
    assert (sizes(dataset), val.trained_on, len(val.similar_ids)) == ((12, 6), 0, 6)

    original = tmp_path / f"val/13{suffix}"
    save(tmp_path / "train/copy.jpg", Image.open(original), objects=[("blue", (26, 40, 34, 48))], quality=60)
    assert load().copies == ((f"{tmp_path}/train/copy.jpg", str(original)),)


@pytest.mark.parametrize("numbered", [True, False])
def test_frames_of_a_moving_camera_are_counted_and_scored_apart(numbered, tmp_path, load):
    for frame in range(12):
        name = f"DJI_{frame:04}" if numbered else f"{'qwertyuiopas'[frame]}"
        save(tmp_path / ("val" if frame % 4 == 2 else "train") / f"{name}.jpg", flight(0, frame))
    save(tmp_path / "val/elsewhere.jpg", flight(1, 0))
    val = (dataset := load()).splits["val"]
    assert sizes(dataset) == (9, 4)

    found = [each.objects.replace(scores=np.ones(1))[: int(each.id != "elsewhere")] for each in val.records]
    metrics = score(val, found, ["cat"], 100)
    assert (metrics["similar_to_training"], metrics["trained_on"]) == (3, 0)
    assert (metrics["ap50"], metrics["ap50_without_similar"]) == (pytest.approx(0.75, abs=0.01), 0)
    assert "3 of the 4 scored images look like" in leak_note(metrics) and "AP50 is 0.000" in leak_note(
        metrics
    )


def test_unrelated_images_do_not_look_alike(tmp_path):
    images = [flight(seed, 0) for seed in range(20)] + [paint(*scene) for scene in scenes(20).values()]
    signatures = sign([save(tmp_path / f"{number}.png", image) for number, image in enumerate(images)])
    assert not len(look_alike_pairs(signatures[::2], signatures[1::2]))


@pytest.mark.parametrize(
    "shown_by", ["source names", "frame names", "numbers", "folders", "pixels", "data.group"]
)
def test_what_belongs_together_stays_on_one_side_of_the_holdout(shown_by, tmp_path, load):
    for clip in range(6):
        for frame in range(4):
            name = {
                "source names": f"{clip}_jpg.rf.{4 * clip + frame:032x}.jpg",
                "frame names": f"{clip}_frame_{frame}.jpg",
                "numbers": f"{clip}_{frame:04}.jpg",
                "folders": f"{clip}/{frame}.jpg",
                "data.group": f"{clip}_{'abcd'[frame]}.jpg",
                "pixels": f"{clip}{frame}.jpg",
            }[shown_by]
            image = photo(clip, pan=2 * frame) if shown_by == "pixels" else photo(4 * clip + frame)
            save(tmp_path / name, image)
    for seed in range(3):
        dataset = load(f"seed={seed}", *[r"data.group=/(\d)_\w\.jpg"] * (shown_by == "data.group"))
        assert sizes(dataset) == (20, 4)
        assert len({each.path.removeprefix(f"{tmp_path}/")[0] for each in dataset.splits["val"].records}) == 1


def test_a_fixed_camera_that_varies_its_jpeg_quality_keeps_its_split(tmp_path, load):
    for number in range(16):
        save(
            tmp_path / ("val" if number % 4 else "train") / f"{number}.jpg", shot(number), quality=75 + number
        )
    for number in range(16, 24):
        save(tmp_path / f"train/{number}.jpg", shot(number), quality=75 + number)
    assert sizes(load()) == (12, 12)


@pytest.mark.parametrize(("augmented", "expected"), [(True, (6, 4)), (False, (10, 4))])
def test_equal_roboflow_names_mark_copies_only_if_the_pictures_agree(augmented, expected, tmp_path, load):
    for number in range(10):
        save(tmp_path / f"train/{number}_jpg.rf.{number:032x}.jpg", flight(number, 0))
    for number in range(4):
        turned = flight(number, 0).rotate(184).point(lambda level: 0.8 * level)
        save(
            tmp_path / f"valid/{number}_jpg.rf.{99:032x}.jpg", turned if augmented else flight(50 + number, 0)
        )
    assert sizes(load()) == expected


def test_data_group_reports_unmatched_images_and_groups_in_both_given_splits(tmp_path, load):
    for seed, name in enumerate(["train/P1_a", "train/P2_a", "train/other", "val/P2_b", "val/P3_a"]):
        save(tmp_path / f"{name}.png", photo(seed))
    dataset = load(r"data.group=[P]\d")
    assert sizes(dataset) == (3, 2)
    assert {each.file.removeprefix(f"{tmp_path}/"): each.cause for each in dataset.problems} == {
        "train/other.png": "does not match data.group",
        "val/P2_b.png": "has the same data.group as a training image",
    }


def test_data_group_is_never_divided_and_must_tell_images_apart(tmp_path, load):
    for number, patient in enumerate("aaaaaaabbb"):
        save(tmp_path / f"patient-{patient}_{number}.jpg", photo(number))
    assert names(load(r"data.group=patient-\w"), "val") == ["patient-b_7", "patient-b_8", "patient-b_9"]
    for pattern, message in (("patient", "all images in one group"), ("nobody", "matches no training image")):
        with pytest.raises(UserError, match=message):
            load(f"data.group={pattern}")


def test_a_single_video_holds_out_its_end_and_trains_on_the_rest(tmp_path, load):
    for frame in range(30):
        save(tmp_path / f"{frame}.jpg", flight(0, frame))
    dataset = load()
    assert (names(dataset, "val"), sizes(dataset)) == ([str(frame) for frame in range(24, 30)], (24, 6))
    assert "24" in dataset.splits["val"].similar_ids


def test_the_holdout_has_a_share_of_a_rare_class_for_every_seed(tmp_path, load):
    for number in range(48):
        save(
            tmp_path / f"egg{number:03}.jpg",
            flight(number, 0),
            objects=[("ok" if number > 5 else "rare", BOX)],
        )
    for seed in range(8):
        held = as_scenes(load(f"seed={seed}"), "val")
        assert len(held) == 10
        assert sum(objects[0][0] == "rare" for _, objects in held.values()) in (1, 2)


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
    found = {tuple(pair) for pair in nearest.near_pairs(queries, known, 2).tolist()}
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
    assert counts == [[10, 10], [2, 2]] if with_val else min(counts[0]) >= 8 and min(counts[1]) >= 1
    assert (dataset.held_out, dataset.splits["val"].trained_on) == (not with_val, 0)
