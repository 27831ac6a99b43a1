"""Runs the examples of docs/extending.md, and tests what that page promises about data and parts."""

import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torchvision.tv_tensors import BoundingBoxes

import frcnn
from frcnn.config import load_config
from frcnn.data.images.decoding import record_pixels
from frcnn.data.own_data import for_training
from frcnn.data.sample_records import in_memory, transformed
from frcnn.models.build import build_detector
from frcnn.utils.progress import silent
from tests.helpers import COLORS, ROOT, TINY, paint, random_batch, record, scenes, write_images, write_voc

EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
QUICK = [*TINY, "train.steps=2", "eval.every=0", "anchors.auto=false"]


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_voc(tmp_path / "my_dataset", tmp_path / "my_dataset", scenes(6))
    train = frcnn.train
    monkeypatch.setattr(
        frcnn, "train", lambda config, *words, **given: train(config, *QUICK, *words, **given)
    )

    def run(word):
        (code,) = (each for each in EXAMPLES if word in each)
        exec(code, names := {"__name__": "example"})
        return SimpleNamespace(**names)

    return run


def weights(run):
    return load_file(run / "model.safetensors")


def differ(first, second):
    return any(not torch.equal(tensor, weights(second)[key]) for key, tensor in weights(first).items())


def samples(count, seed=0):
    return [
        frcnn.Sample(
            paint(size, objects), [box for _, box in objects], [[*COLORS].index(n) for n, _ in objects]
        )
        for size, objects in scenes(count, seed).values()
    ]


def test_every_example_is_short_and_is_run_below():
    assert len(EXAMPLES) == 9 and max(code.count("\n") for code in EXAMPLES) < 30


def test_a_dataset(run_example):
    example = run_example("class Squares")
    assert (example.metrics["images"], list(example.metrics["per_class"])) == (4, ["square"])


@pytest.mark.parametrize("word", ["def quarter_turn", "def diou", "def hard_background"])
def test_a_transform_loss_or_sampler_changes_what_is_learnt_and_is_not_needed_to_load(word, run_example):
    run = run_example(word).run
    assert differ(run, frcnn.train("my_dataset"))
    assert frcnn.load(run).classes == ["blue", "green", "red"]
    with pytest.raises(frcnn.UserError, match=r"transform|box_loss|sampler"):
        frcnn.train("my_dataset", out=run, resume=True)


def test_a_backbone_learns_and_must_be_passed_again(run_example):
    example = run_example("class Plain")
    body = example.detector.model.backbone.body
    assert torch.equal(body.stages[0][0].weight, weights(example.run)["backbone.body.stages.0.0.weight"])
    assert all(parameter.requires_grad for parameter in body.parameters())
    with pytest.raises(frcnn.UserError, match=re.escape("frcnn.Parts(backbone=<your Plain>)")):
        frcnn.load(example.run)
    parts = frcnn.Parts(backbone=example.Plain())
    saved = json.loads((example.run / "metrics.json").read_text())
    assert frcnn.evaluate(example.run, parts=parts)["ap"] == saved["ap"]
    assert frcnn.explain(example.run, parts=parts).exists()


def test_a_roi_head(run_example):
    example = run_example("class WithClass")
    assert "gt_class" in (example.run / "train.log").read_text()
    frcnn.load(example.run, parts=frcnn.Parts(roi_head=example.WithClassOfGroundTruth))


def test_a_branch_is_trained_and_must_be_passed_again(run_example):
    example = run_example("class AdjustBox")
    assert "adjust" in (example.run / "train.log").read_text()
    with pytest.raises(frcnn.UserError, match=re.escape("roi_branch=<your AdjustBox>")):
        frcnn.load(example.run)
    (branch,) = frcnn.load(
        example.run, parts=frcnn.Parts(roi_branch=example.AdjustBox)
    ).model.roi_head.branches
    assert torch.equal(branch.regress.weight, weights(example.run)["roi_head.branches.0.regress.weight"])


@pytest.mark.parametrize("recipe", ["voc", "custom"])
@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=code.split("Parts(")[1].split("=")[0]) for code in EXAMPLES if "Parts(" in code],
)
def test_every_example_of_a_part_trains_and_detects_on_both_recipes(code, recipe, monkeypatch):
    monkeypatch.setattr(frcnn, "train", lambda _, parts: parts)
    monkeypatch.setattr(frcnn, "load", lambda *_, **__: None)
    exec(code, names := {"__name__": "example"})
    model, batch = build_detector(load_config(recipe, TINY), 3, parts=names["run"]), random_batch()
    sum(model(batch).terms.values()).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)
    assert model.eval().detect(batch.images, batch.sizes).valid.any()


def test_a_callback(run_example):
    lines = (run_example("class JsonLines").run / "log.jsonl").read_text().splitlines()
    first, last = map(json.loads, lines)
    assert (first["step"], last["step"]) == (1, 2) and first["loss/total"] > 0 and "ap" in last


class Shifting:
    """A Dataset that augments, as many do."""

    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        image, boxes, labels, _ = self.items[index]
        shift = random.randrange(9) + np.random.randint(9) + int(torch.randint(9, ()))
        padded = torch.tensor(np.pad(image, ((0, 0), (shift, 0), (0, 0)))).permute(2, 0, 1) / 255
        return padded, torch.tensor(boxes) + torch.tensor([shift, 0, shift, 0]), torch.tensor(labels)


def test_random_data_and_transforms_resume_exactly_with_other_workers_and_fitted_anchors(tmp_path):
    def train(name, *words, **given):
        data = frcnn.Data(Shifting(samples(8)), None, [*COLORS])
        words = [*TINY, "train.steps=4", "augment.mosaic=0.5", *words]
        given |= {"transform": lambda sample: sample._replace(image=sample.image // random.randint(1, 3))}
        return frcnn.train({"anchors": "auto"}, *words, data=data, out=tmp_path / name, **given)

    def interrupt(event):
        if event.step == 4:
            raise KeyboardInterrupt

    whole = train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("broken", callbacks=[SimpleNamespace(on_step=interrupt)])
    assert "Resuming after step 3" not in (tmp_path / "broken/train.log").read_text()
    resumed = train("broken", "data.workers=2", resume=True)
    assert re.search(
        "(?s)Fitted .* anchor shapes.*Resuming after step 3", (resumed / "train.log").read_text()
    )
    assert not differ(whole, resumed)


def test_a_folder_given_as_data_is_what_training_sees(devkit, trained, tmp_path):
    words = ["data.train=VOC2007/trainval", "data.val=VOC2007/test"]
    data = frcnn.dataset(devkit, *words)
    assert (data.classes, len(data.train), len(data.val)) == (["blue", "green", "red"], 12, 5)
    size, objects = scenes(1, seed=1, prefix="test")["test0"]
    first = data.val[0]
    assert np.array_equal(first.image, paint(size, objects)) and first.path.endswith("test0.png")
    assert [
        (data.classes[n], tuple(box)) for n, box in zip(first.labels, first.boxes, strict=True)
    ] == objects

    # The same images as plain samples, with the classes in another order.
    own = frcnn.Data([], samples(5, seed=1), [*COLORS])
    expected = json.loads(trained.metrics.read_text())["ap"]
    for number, each in enumerate([data, own]):
        assert frcnn.evaluate(trained.path, data=each, out=tmp_path / str(number))["ap"] == pytest.approx(
            expected
        )
    with pytest.raises(frcnn.UserError, match="trained on all 12"):
        frcnn.evaluate(trained.path, data=frcnn.Data([], samples(12), [*COLORS]))


def test_ignored_regions_follow_a_transform(tmp_path):
    write_images(tmp_path, {"a": ((20, 30), [("red", (1, 2, 5, 6))])})
    given = record([[1, 2, 5, 6], [10, 0, 30, 8]], crowd=[1], size=(20, 30), path=str(tmp_path / "a.png"))

    def swap_axes(sample):
        return frcnn.Sample(sample.image.swapaxes(0, 1), sample.boxes[:, [1, 0, 3, 2]], sample.labels)

    result = transformed(given, swap_axes, [0], False, 1, frcnn.config.Config().input)
    objects = result.training_objects(False)
    assert (objects.boxes.tolist(), objects.labels.tolist()) == ([[2, 1, 6, 5]], [0])
    assert objects.ignore_boxes.tolist() == [[0, 10, 8, 30]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": [1, 3]}, "0 to 2"),
        ({"labels": ["red", "blue"]}, "indices"),
        ({"labels": [0]}, r"\[N, 4\]"),
        ({"boxes": [[20, 20, 5, 5], [1, 1, 9, 9]]}, "width, height"),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]] * 2}, "in pixels"),
        ({"image": np.zeros(5)}, "shape"),
    ],
)
def test_a_bad_sample_is_named_before_a_run_is_made(change, message, tmp_path):
    items = samples(3)
    items[1] = items[1]._replace(**change)
    with pytest.raises(frcnn.UserError, match=rf"train\[1\]: .*{message}"):
        frcnn.train("custom", *QUICK, data=frcnn.Data(items, None, [*COLORS]), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_boxes_that_state_their_format_are_converted():
    boxes = BoundingBoxes([[10, 10, 40, 30]], format="XYWH", canvas_size=(64, 64))
    found = in_memory([np.zeros((64, 64, 3), np.uint8), boxes, [0]], "x", 1, frcnn.config.Config().input)
    assert found.objects.boxes.tolist() == [[10, 10, 50, 40]]


def test_deep_samples_get_one_scale_that_keeps_their_contrast():
    def frame(ground):
        values = np.full((64, 64), ground, np.uint16)
        values[10:40, 10:40] = 8460
        return frcnn.Sample(values, [[10, 10, 40, 40]], [0])

    dataset = for_training(
        frcnn.Data([frame(8080), frame(8090)], [], ["warm"]), frcnn.config.Config(), silent
    )
    assert dataset.settings == {"input.pixel_range": (8080.0, 8460.0)}
    assert [
        record_pixels(each)[[0, 20], [0, 20], 0].tolist() for each in dataset.splits["train"].records
    ] == [
        [0, 255],
        [7, 255],
    ]


def test_the_holdout_of_a_dataset_with_its_own_generator_is_found_again(tmp_path):
    class Noise:
        rng = np.random.default_rng(0)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            image = self.rng.integers(0, 256, (6, 6, 3), dtype=np.uint8).repeat(10, 0).repeat(10, 1)
            return frcnn.Sample(image, [[5, 5, 30, 30]], [0])

    data = frcnn.Data(Noise(), None, ["a"])
    metrics = frcnn.evaluate(frcnn.train("custom", *QUICK, data=data, out=tmp_path / "run"), data=data)
    assert (metrics["split"], metrics["images"]) == ("holdout", 2)
