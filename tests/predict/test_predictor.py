import json
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import frcnn
from frcnn.config import override_config
from frcnn.evaluation.results import overlaps
from frcnn.weights.file import load_model, read_weights, save_weights
from tests.helpers import TINY, paint, scenes, write, write_images

SCENE = (64, 96), [("red", (8, 10, 32, 40)), ("blue", (56, 20, 80, 50))]


@pytest.fixture(scope="module")
def detector(trained, tmp_path_factory):
    """From the weights file alone."""
    return frcnn.load(shutil.copy(trained.weights, tmp_path_factory.mktemp("alone")))


def test_boxes_are_in_the_images_own_pixels(detector):
    found = detector(paint(*SCENE).resize((480, 320)))
    for name, box in SCENE[1]:
        assert overlaps(found.boxes, 5.0 * np.array([box]))[found.names.index(name)] > 0.6
    assert found.scores.tolist() == sorted(found.scores, reverse=True)


def test_every_form_of_an_image_gives_the_same(detector, tmp_path):
    image, exif = paint(*SCENE), Image.Exif()
    array = np.asarray(image)  # which is read-only
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "图.png")
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    forms = [
        *(tmp_path / "图.png", str(tmp_path / "turned.png"), Image.open(tmp_path / "turned.png")),
        *(
            image.convert("RGBA"),
            image.quantize(),
            array,
            array / 255,
            array.astype(float),
            array.astype(int),
        ),
        *(
            array.astype(np.uint16) * 257,
            array[..., ::-1].copy()[..., ::-1],
            torch.tensor(array).permute(2, 0, 1),
        ),
    ]
    expected = detector(image)
    assert len(expected.names) >= 2
    for found in detector(iter(forms)):
        np.testing.assert_equal(tuple(found), tuple(expected))
    grey = image.convert("L")
    np.testing.assert_equal(tuple(detector(np.asarray(grey))), tuple(detector(grey.convert("RGB"))))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.jpg", "nowhere.jpg: unreadable"),
        (np.zeros((1, 2, 9, 9, 3)), "shape"),
        (np.zeros((0, 9, 3)), "shape"),
        (None, "NoneType"),
        (b"encoded", "this bytes"),
        ("clip.mp4", "missing, damaged or not a video"),
        (["clip.mp4"], "is a video"),
        (np.linspace(-2, 2, 243).reshape(9, 9, 3), "normalised"),
    ],
)
def test_what_is_no_image_is_named(detector, image, message):
    with pytest.raises(frcnn.UserError, match=message):
        detector(image)


def test_a_folder_gives_a_prediction_for_each_of_its_images(detector, tmp_path):
    write_images(tmp_path / "deep", scenes(3))
    write(tmp_path / "notes.txt", "no image")
    found = detector(str(tmp_path))
    assert [each.path for each in found] == [tmp_path / f"deep/im{number}.png" for number in range(3)]
    np.testing.assert_equal(tuple(found[2]), tuple(detector(found[2].path)))


def test_boxes_go_to_supervision_and_captions_can_be_left_out(detector):
    found = detector(paint(*SCENE).resize((480, 320)))
    converted = found.to_supervision()
    np.testing.assert_equal((converted.xyxy, converted.confidence, converted.class_id), tuple(found)[:3])
    assert converted["class_name"].tolist() == found.names and len(found[:0].to_supervision()) == 0
    assert found.masks is found.corners is converted.mask is None
    assert found.plot().tobytes() != found.plot(captions=False).tobytes()


def test_nothing_found_and_odd_sizes_keep_their_shapes(trained):
    strict = frcnn.load(trained.path, "detection.score_threshold=1")
    for found in strict([np.zeros((1, 1), np.uint8), np.zeros((5, 900, 3), np.uint8)]):
        assert (found.boxes.shape, found.names) == ((0, 4), [])


def test_training_from_python_by_a_shipped_name(devkit, tmp_path):
    run = frcnn.train("custom", *TINY, f"data.root={devkit / 'VOC2007'}", "train.steps=1", out=str(tmp_path))
    assert json.loads((run / "metrics.json").read_text())["images"] == 5
    assert frcnn.load(run).classes == ["blue", "green", "red"]


def test_weights_run_in_fp32_unless_asked_and_then_the_cost_is_shown(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    info, tensors = read_weights(trained.weights)
    trained_in_bf16 = info._replace(config=override_config(info.config, ["precision=bf16"]))
    save_weights(
        weights := tmp_path / "model.safetensors", load_model(tensors, info.config, 3), trained_in_bf16
    )
    shutil.copy(trained.history, tmp_path)
    assert frcnn.load(weights).runtime.precision == "fp32"
    assert frcnn.load(weights, "precision=auto").runtime.precision == "bf16"
    exact = frcnn.evaluate(weights)
    assert "ap_in_fp32" not in exact
    assert frcnn.evaluate(weights, "precision=bf16")["ap_in_fp32"] == exact["ap"]


def test_a_batch_that_does_not_fit_is_run_image_by_image(trained, monkeypatch):
    detector, images = frcnn.load(trained.path, "eval.batch_size=3"), [paint(*SCENE)] * 3
    expected, detect = detector(images[0]), detector.model.detect

    def one_at_most(batch, sizes):
        if len(batch) > 1:
            raise RuntimeError("CUDA out of memory")
        return detect(batch, sizes)

    monkeypatch.setattr(detector.model, "detect", one_at_most)
    assert [each.boxes.tolist() for each in detector(images)] == [expected.boxes.tolist()] * 3


def test_frames_that_come_in_one_array_are_each_their_own(trained):
    frames = [np.array(paint((64, 96), [("red", (x, 10, x + 24, 40))])) for x in (8, 30, 60)]

    def camera():
        buffer = np.zeros_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    found = frcnn.load(trained.path, "eval.batch_size=8")(camera())
    assert [each.boxes[0, 0] for each in found] == pytest.approx([8, 30, 60], abs=5)
