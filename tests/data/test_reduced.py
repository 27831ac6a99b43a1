"""Decoding at a reduced size, held to full decoding."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from frcnn.data.images import reduced
from frcnn.data.images.decoding import UnreadableImage, record_pixels
from frcnn.data.images.reduced import read_preview, read_reduced, read_resized
from frcnn.data.loader import transforms
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.data.loader.batches import make_batch
from frcnn.data.loader.transforms import TransformedSample, read_sample_pixels, sample_pixels
from tests.helpers import record, tiny_config

HEIGHT, WIDTH = 601, 833  # each is 1 more than a multiple of 8, so the last block is nearly all padding


def photo(folder, orientation=1, kind="JPEG", mode="RGB"):
    """Return the record of an image with one soft, bright spot on black."""
    y, x = np.ogrid[:HEIGHT, :WIDTH]
    spot = np.exp(-((x - 450.3) ** 2 + (y - 270.6) ** 2) / (2 * 35**2))
    tags = Image.Exif()
    tags[274] = orientation
    image = Image.fromarray((spot[..., None] * [250, 220, 190]).round().astype(np.uint8))
    image.convert(mode).save(folder / "photo", kind, quality=98, exif=tags)
    size = (WIDTH, HEIGHT) if orientation >= 5 else (HEIGHT, WIDTH)
    return replace(
        record([[200, 200, 400, 400]], size=size, path=str(folder / "photo")), orientation=orientation
    )


def centroid(pixels):
    weights = (np.asarray(pixels, float).mean(2) - 10).clip(min=0)
    return (np.indices(weights.shape) * weights).sum((1, 2)) / weights.sum()


@pytest.fixture(autouse=True)
def every_image_is_large(monkeypatch):
    monkeypatch.setattr(transforms, "MIN_REDUCED_PIXELS", 0)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_reduced_jpeg_lies_within_a_twentieth_of_a_pixel_of_the_whole_one(orientation, tmp_path):
    given = photo(tmp_path, orientation)
    whole = record_pixels(given)
    for reduction, shrink in ((2, 2.1), (4, 5.3), (8, 8.4)):
        assert read_reduced(given, shrink).pixels.shape[0] == -(-given.height // reduction)
        for window in ((0, 0, given.width, given.height), (101, 67, given.width - 43, given.height - 45)):
            size = int((window[3] - window[1]) / shrink), int((window[2] - window[0]) / shrink)
            sample = TransformedSample(given, window, size, flip=True)
            fast, plain = read_sample_pixels(sample), sample_pixels(sample, whole)
            assert not torch.equal(fast, plain)
            np.testing.assert_allclose(centroid(fast), centroid(plain), atol=0.05)
            np.testing.assert_allclose(fast.int(), plain.int(), atol=6)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {"size": (HEIGHT // 2 + 1, WIDTH // 2)}),
        ("JPEG", "RGB", {"exact": True}),
        ("JPEG", "RGB", {"antialias": False}),
        ("JPEG", "CMYK", {}),
        ("PNG", "RGB", {}),
    ],
)
def test_inference_mild_shrinking_and_other_formats_get_the_same_pixels(kind, mode, options, tmp_path):
    given = photo(tmp_path, 3, kind, mode)
    sample = TransformedSample(given, (0, 0, WIDTH, HEIGHT), (60, 83))._replace(**options)
    assert torch.equal(read_sample_pixels(sample), sample_pixels(sample, record_pixels(given)))


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 1}]
)
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_tile_at_its_own_size_has_exactly_the_pixels_of_the_whole_image(
    orientation, options, tmp_path, capfd
):
    given, tags = replace(record([], size=(203, 203)), orientation=orientation), Image.Exif()
    tags[274] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (203, 203, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a.jpg", exif=tags, **options)
    given = replace(given, path=str(tmp_path / "a.jpg"))
    for x, y in ((0, 0), (153, 0), (31, 77), (153, 153)):
        sample = TransformedSample(given, (x, y, x + 50, y + 50), (40, 40))
        assert max(read_reduced(given, 1, sample.window).pixels.shape) < 100
        assert torch.equal(read_sample_pixels(sample), sample_pixels(sample, record_pixels(given)))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("tiling", [[], ["input.tile=400", "input.tile_zoom=0.2"]])
def test_mosaics_and_tiles_match_those_from_whole_images(tiling, tmp_path):
    config = tiny_config("augment.mosaic=0.5", "augment.scale_jitter=[0.7,1.8]", *tiling)
    for spec in training_batches([photo(tmp_path, 6, mode="L")], config, range(4)):
        fast, plain = make_batch(spec, False), make_batch(spec, False, record_pixels)
        assert not torch.equal(fast.images, plain.images)
        assert (fast.images.float() - plain.images).abs().mean() < 0.3


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_preview_keeps_the_place_of_an_object(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(reduced, "MAX_FILTERED_PIXELS", 100_000)
    pixels, transform = read_preview(photo(tmp_path, kind=kind), 100)
    assert pixels.shape == (72, 100, 3)
    expected = transform.move_points(np.array([450.8, 271.1]))  # a pixel's centre is at its index + 0.5
    np.testing.assert_allclose(centroid(pixels)[::-1] + 0.5, expected, atol=0.05)


def test_a_file_that_was_replaced_by_one_of_another_size_is_reported(tmp_path):
    with pytest.raises(UnreadableImage, match="is no longer 833×600"):
        read_resized(replace(photo(tmp_path), height=600), (10, 10))
