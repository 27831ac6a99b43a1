import inspect
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import frcnn
from frcnn.weights.file import load_model, read_weights, save_weights
from tests.helpers import TINY, paint, scenes, write, write_images

SCENE = (64, 96), [("red", (8, 10, 32, 40)), ("blue", (56, 20, 80, 50))]


def test_a_function_and_a_package_can_share_a_name():
    import frcnn.anchors.grid as grid
    import frcnn.explain.funnel as funnel

    assert (grid, funnel) == (frcnn.anchors.grid, frcnn.explain.funnel)
    for name in ("anchors", "explain", "export", "predict"):
        public, function = getattr(frcnn, name), getattr(frcnn.api, name)
        assert (inspect.signature(public), public.__doc__) == (inspect.signature(function), function.__doc__)
        assert pickle.loads(pickle.dumps(public)) is public


def test_a_datasets_path_or_a_dict_serves_as_a_config_and_nothing_is_printed(
    devkit, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    root, steps = devkit / "VOC2007", []
    assert frcnn.check({"data": {"root": root}}) == frcnn.check(root)

    class Counter:
        def on_step(self, event):
            steps.append(event.step)

    run = frcnn.train(root, *TINY, "train.steps=2", callbacks=[Counter()])
    assert run.name.startswith("VOC2007-") and steps == [1, 2]
    assert frcnn.evaluate() == json.loads((run / "metrics.json").read_text())
    assert capsys.readouterr().out == ""


def test_a_batch_gives_a_prediction_for_each_image(trained):
    detector = frcnn.load(trained.path)
    batch = np.stack([paint(*SCENE), np.fliplr(paint(*SCENE))])
    expected = [tuple(detector(image)) for image in batch]
    for form in (batch, torch.from_numpy(batch).permute(0, 3, 1, 2) / 255):
        np.testing.assert_equal([tuple(found) for found in detector(form)], expected)


def test_a_prediction_draws_and_saves_itself(trained, tmp_path):
    paint(*SCENE).save(photo := tmp_path / "photo.png")
    found = pickle.loads(pickle.dumps(frcnn.load(trained.path)(photo)))
    boxes, scores, _, _ = found
    changed = (np.array(found.plot(scores[0])) != np.array(found.plot(1))).any(axis=2)
    rows, columns = np.nonzero(changed)
    assert changed.shape[::-1] == Image.open(photo).size
    last_centre = np.array([columns.max(), rows.max()]) + 0.5
    assert last_centre == pytest.approx(boxes[0, 2:], abs=0.5)

    assert found.save(tmp_path / "a.png", 1) == found.save(tmp_path / "a.png")
    assert Image.open(tmp_path / "a.png").tobytes() == found.plot().tobytes()
    assert found._repr_jpeg_().startswith(b"\xff\xd8")
    for file, message in ((photo, "would be replaced"), (write(tmp_path / "a.txt", ""), "as an image")):
        with pytest.raises(frcnn.UserError, match=message):
            found.save(file)


def test_a_prediction_counts_and_selects_its_detections(trained):
    found = frcnn.load(trained.path, "detection.score_threshold=0")(paint(*SCENE))
    boxes, scores, labels, names = found
    count = (scores > 0.5).sum()
    assert len(found) == len(boxes) > count > 0
    for index in (scores > 0.5, slice(count), list(range(count))):
        np.testing.assert_equal(
            tuple(found[index]), (boxes[:count], scores[:count], labels[:count], names[:count])
        )
    assert (found[-1].boxes.tolist(), len(found[[]])) == (boxes[-1:].tolist(), 0)
    assert found[:count].plot(0).tobytes() == found.plot(0.5).tobytes()


def test_predictions_can_be_saved_from_several_threads(trained, tmp_path):
    found = frcnn.load(trained.path)([paint(*scene) for scene in scenes(12).values()])
    with ThreadPoolExecutor(6) as pool:
        files = list(pool.map(lambda each, number: each.save(tmp_path / f"{number}.png"), found, range(12)))
        list(pool.map(lambda each: each.save(tmp_path / "latest.png"), found))
    drawn = [each.plot().tobytes() for each in found]
    assert [Image.open(file).tobytes() for file in files] == drawn
    assert Image.open(tmp_path / "latest.png").tobytes() in drawn


def test_drawings_start_at_the_threshold_that_the_run_recorded(trained, tmp_path):
    (info, tensors), weights = read_weights(trained.weights), tmp_path / "model.safetensors"
    save_weights(weights, load_model(tensors, info.config, 3), info._replace(threshold=0.001))
    paint(*SCENE).save(photo := tmp_path / "photo.png")
    found = frcnn.load(weights, "detection.score_threshold=0")(photo)
    assert found.plot().tobytes() == found.plot(0.001).tobytes() != found.plot(0.5).tobytes()
    out = frcnn.predict(weights, photo, "detection.score_threshold=0", out=tmp_path / "out")
    assert (out / "photo.png.jpg").read_bytes() == found.save(tmp_path / "own.jpg", 0.001).read_bytes()


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_an_image_too_large_for_memory_is_named(allocate, trained, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("frcnn.inference.engine.to_results", lambda *_: allocate(1 << 58))
    monkeypatch.setattr("frcnn.explain.funnel.to_results", lambda *_: allocate(1 << 58))
    for function in (frcnn.evaluate, frcnn.explain):
        with pytest.raises(frcnn.UserError, match=r"not enough memory .*test\d.*input.tile"):
            function(trained.path, out=tmp_path / "out")
    write_images(tmp_path, scenes(2))
    with pytest.raises(frcnn.UserError, match="2 of the 2 files"):
        frcnn.predict(trained.path, tmp_path, out=tmp_path / "out")
    assert f"not enough memory for {tmp_path / 'im1.png'}" in caplog.text
