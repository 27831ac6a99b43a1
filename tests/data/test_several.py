"""Several datasets as one, and classes that are renamed, merged or dropped."""

import json

import pytest

import frcnn
from frcnn.config import load_config, override_config
from frcnn.utils.errors import UserError
from tests.data.exports import cvat, labelme
from tests.helpers import (
    TINY,
    as_scenes,
    coco_document,
    saved_and_read,
    scenes,
    settings,
    write,
    write_coco,
    write_images,
    write_yolo,
)

DAY, NIGHT, DUSK, VAL = (
    scenes(4, seed, prefix) for seed, prefix in enumerate(("day", "night", "dusk", "held"))
)


@pytest.fixture
def three(tmp_path):
    for split, made in (("train", DAY), ("val", VAL)):
        write_yolo(tmp_path / "day/images" / split, tmp_path / "day/labels" / split, made)
    write(tmp_path / "day/data.yaml", "train: images/train\nval: images/val\nnames: [red, green, blue]")
    write_coco(tmp_path / "night/images", tmp_path / "night/labels.json", NIGHT, ids=(7, 1, 0))
    write_images(tmp_path / "dusk", DUSK)
    labelme(
        tmp_path / "dusk",
        {name: (size, [(kind.title(), box) for kind, box in own]) for name, (size, own) in DUSK.items()},
    )
    return [tmp_path / name for name in ("day", "night", "dusk")]


def test_each_dataset_gives_its_splits_and_classes_match_by_name(three, load):
    for dataset in (load(), load(f"data.root=[{','.join(map(str, three))}]")):
        assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (DAY | NIGHT | DUSK, VAL)
        assert dataset.classes == ["red", "green", "blue"]
        assert len(set(dataset.splits["train"].category_ids)) == 3


@pytest.mark.parametrize(
    ("overrides", "train", "val"),
    [
        (["data.val=night"], DAY | DUSK, NIGHT),
        (["data.train=[day/train,dusk]"], DAY | DUSK, VAL),
        (["data.train=dusk", "data.val=[val,night]"], DUSK, VAL | NIGHT),
    ],
)
def test_splits_are_named_by_their_dataset(overrides, train, val, three, load):
    dataset = load(*overrides)
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (train, val)


def test_a_folders_name_can_make_it_the_validation_split(tmp_path, load):
    for name, made, export in (("train", DAY, cvat), ("valid", VAL, labelme)):
        write_images(tmp_path / name, made)
        export(tmp_path / name, made)
    dataset = load()
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (DAY, VAL)


def test_images_of_one_name_stay_with_their_own_labels(tmp_path, load):
    for seed, export in enumerate((cvat, labelme)):
        write_images(tmp_path / str(seed), scenes(4, seed))
        export(tmp_path / str(seed), scenes(4, seed))
    dataset = load("data.val=1")
    assert (as_scenes(dataset, "train"), as_scenes(dataset, "val")) == (scenes(4, 0), scenes(4, 1))


def test_classes_are_renamed_merged_and_dropped(three, load):
    dataset = load("data.rename={red: warm, green: warm}", "data.drop=blue")
    assert dataset.classes == ["warm"]
    assert as_scenes(dataset) == {
        name: (size, [("warm", box) for kind, box in own if kind != "blue"])
        for name, (size, own) in (DAY | NIGHT | DUSK | VAL).items()
    }
    swapped = load("data.rename.red=blue", "data.rename.blue=red")
    assert [name for name, _ in as_scenes(swapped)["dusk0"][1]] == ["blue", "green"]
    with pytest.raises(UserError, match=r"(?s)data\.drop has 'bleu'.*Did you mean 'blue'"):
        load("data.drop=bleu")


def test_the_settings_survive_a_runs_config(three):
    config = load_config(
        three[0], [str(three[1]), "data.rename={no. 1: 'yes', 0: cat}"]
    ).with_absolute_paths()
    again = override_config(saved_and_read(config), ["seed=1"])
    assert (again.data.roots, again.data.rename) == (tuple(three[:2]), {"no. 1": "yes", "0": "cat"})
    assert load_config({"data": {"rename": {0: "cat"}}}).data.rename == {"0": "cat"}
    assert settings().data.rename == {}


@pytest.mark.parametrize(
    ("names", "overrides"), [("aab", []), ("acb", ["data.rename={c: a}"]), ("aab", ["data.drop=b"])]
)
def test_results_may_use_any_id_of_a_merged_class(names, overrides, tmp_path):
    document = coco_document(VAL)
    for row, name in zip(document["categories"], names, strict=True):
        row["name"] = name
    write(tmp_path / "data/val.json", json.dumps(document))
    results = write(
        tmp_path / "results.json", json.dumps([row | {"score": 1} for row in document["annotations"]])
    )
    assert frcnn.evaluate(tmp_path / "data", *overrides, detections=results)["ap"] == 1


def test_a_run_on_several_folders_resumes_scores_and_explains(three, tmp_path, monkeypatch):
    class Interrupt:
        def on_validation(self, event):
            raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    words = [
        "night",
        "dusk",
        *TINY,
        "train.steps=2",
        "anchors.sizes=[20]",
        "anchors.strides=[8]",
        "data.rename={green: red}",
    ]
    with pytest.raises((UserError, KeyboardInterrupt)):
        frcnn.train(*words, out="run", callbacks=[Interrupt()])
    with pytest.raises(UserError, match=r"data\.rename\.blue"):
        frcnn.train(*words, "data.rename.blue=Blue", out="run", resume=True)
    run = frcnn.train(*words, out="run", resume=True).resolve()
    monkeypatch.chdir(three[0])
    assert frcnn.evaluate(run) == json.loads((run / "metrics.json").read_text())
    assert frcnn.explain(run).is_file()
    assert frcnn.load(run).classes == ["blue", "red"]
