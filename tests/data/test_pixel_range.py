"""16-bit and floating-point images share one scale, which keeps their objects' contrast."""

import numpy as np
import pytest
import tifffile

import frcnn
from frcnn.config import with_settings
from frcnn.data.dataset import load_for_scoring
from frcnn.data.images.decoding import record_pixels
from frcnn.data.images.pictures import as_pixels
from frcnn.training.loop import train
from frcnn.utils.errors import UserError
from tests.helpers import saved_and_read, settings, tiny_config, voc_xml, write


def write_frames(root, ground, level, dtype, spoil=lambda frame: None, side=16):
    """Four frames to train on and two to validate. The second of each is spoilt."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 4), ("val", 2)):
        for number in range(count):
            frame = ground + (level - ground) * rng.normal(0, 0.03, (96, 128))
            frame[40 : 40 + side, 40 : 40 + side] = level
            if number == 1:
                spoil(frame)
            box = (40, 40, 40 + side, 40 + side)
            write(root / f"{split}/{split}{number}.xml", voc_xml((96, 128), [("hot", box)]))
            tifffile.imwrite(root / f"{split}/{split}{number}.tif", frame.astype(dtype))


def setting(place, value):
    return lambda frame: frame.__setitem__(place, value)


@pytest.mark.parametrize("side", [2, 16])
@pytest.mark.parametrize(
    ("ground", "level", "dtype", "spoil"),
    [
        (29500, 30700, np.uint16, setting((3, 3), 65535)),
        (8000, 7900, np.uint16, setting(np.s_[:, :30], 0)),
        (-200, 300, np.int16, setting(np.s_[:20], -32768)),
        (0.3, 0.9, np.float32, setting((3, 3), 3e38)),
        (293.1, 293.6, np.float64, setting(np.s_[:, 90:], np.nan)),
        (1e-7, 5e-7, np.float32, setting((3, 3), np.inf)),
    ],
)
def test_one_scale_keeps_the_contrast_in_training_and_prediction(
    ground, level, dtype, spoil, side, tmp_path, load
):
    write_frames(tmp_path, ground, level, dtype, spoil, side)
    dataset = load()
    saved = saved_and_read(with_settings(settings(), dataset.settings))
    records = dataset.splits["train"].records + dataset.splits["val"].records
    images = [record_pixels(record)[..., 0].astype(int) for record in records]
    assert len({image[40, 40] for image in images}) == 1
    assert min(abs(image[40, 40] - np.median(image[70:, 40:80])) for image in images) > 120
    for record in records:
        for given in (record.path, tifffile.imread(record.path)):
            np.testing.assert_array_equal(as_pixels(given, saved.input), record_pixels(record))


def test_a_stated_range_is_used_and_per_image_is_the_scale_of_a_model_without_one(tmp_path, load):
    write_frames(tmp_path, 1000, 3000, np.uint16)
    stated, own = load("input.pixel_range=0,5000"), load("input.pixel_range=per_image")
    assert not stated.settings and not own.settings
    assert record_pixels(stated.splits["val"].records[0])[40, 40, 0] == 153
    record = own.splits["val"].records[0]
    assert record_pixels(record)[40, 40, 0] == as_pixels(record.path, settings().input)[40, 40, 0] == 187


def test_images_on_another_scale_are_refused(tmp_path, load):
    write_frames(tmp_path, 29500, 30700, np.uint16)
    saved = with_settings(settings(), load().settings)
    with pytest.raises(UserError, match=r"values from 0 to 1, but the model takes 29\d+ as black"):
        as_pixels(np.eye(64), saved.input)
    for path in sorted(tmp_path.glob("train/*.tif"))[:2]:
        tifffile.imwrite(path, tifffile.imread(path) / 65535)
    with pytest.raises(UserError, match=r"(?s)train0\.tif: its objects have no contrast.*per_image"):
        load()


@pytest.mark.parametrize("value", ["[5,5]", "auto", "7", "[0,nan]"])
def test_a_bad_range_names_the_choices(value):
    with pytest.raises(UserError, match=r"input\.pixel_range: give \[low, high\], per_image"):
        settings(f"input.pixel_range={value}")


def test_the_weights_keep_the_range_for_scoring_and_prediction(tmp_path, load):
    write_frames(tmp_path / "data", 29500, 30700, np.uint16)
    root = f"data.root={tmp_path / 'data'}"
    expected = load(root).splits["val"].records[0]
    train(tiny_config(root, "train.steps=1"), tmp_path / "run")
    config = frcnn.load(tmp_path / "run").config
    assert config.input.pixel_range == expected.pixel_range
    np.testing.assert_array_equal(as_pixels(expected.path, config.input), record_pixels(expected))
    assert {each.pixel_range for each in load_for_scoring(config).splits["val"].records} == {
        expected.pixel_range
    }
