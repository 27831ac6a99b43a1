"""Exports of masks, of rotated boxes, and of a run with tiles."""

import logging
import re

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import frcnn
from frcnn.export.check import check_export
from frcnn.export.processing import InputForm
from frcnn.inference.runtimes import RUNTIMES, start_session
from frcnn.utils.errors import UserError
from frcnn.utils.progress import silent
from tests.helpers import ROOT, paint
from tests.inference.test_tiles import mosaic

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SURE = "detection.score_threshold=0.3"


def with_noise(image):
    """Return the pixels with a little noise, so that no two boxes have the same score."""
    pixels = np.array(image)
    return pixels + np.random.default_rng(0).integers(4, size=pixels.shape, dtype=np.uint8) * (pixels < 250)


def drawn_image(run):
    """Return one of the run's images, enlarged so that the graph has to scale its results."""
    image = Image.open(min((run.path.parents[1] / "data").rglob("*.png")))
    return with_noise(image.convert("RGB").resize((image.width * 3 // 2, image.height * 3 // 2 + 1)))


def assert_the_check_notices_a_wrong(field, file, run, *overrides):
    model = onnx.load(file)
    nodes = model.graph.node
    place = next(i for i, node in enumerate(nodes) if field in node.output)
    nodes[place].output[0] = "right"
    nodes.insert(place + 1, onnx.helper.make_node("Neg", ["right"], [field]))
    engine = frcnn.load(run.path, *overrides).engine
    with pytest.raises(UserError, match="gives only 0 of"):
        check_export(model, engine, InputForm(), [], True, silent)


def test_masks_pasted_as_in_the_docs_are_pytorchs(trained_masks, tmp_path, caplog):
    tiles = ["input.tile=200", "input.tile_zoom=0.67"]  # the image fits into one tile
    with caplog.at_level(logging.INFO, "frcnn"):
        file = frcnn.export(trained_masks.path, SURE, *tiles, out=tmp_path / "masks.onnx")
    assert (
        caplog.text.count("and their masks within") == 2 and "takes one tile of up to 200 px" in caplog.text
    )
    image = drawn_image(trained_masks)
    expected = frcnn.load(trained_masks.path, SURE, *tiles)(image)
    assert expected.masks.sum() > 100

    snippet = re.search(r"(?s)## Masks.*?```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"))
    names = {"session": onnxruntime.InferenceSession(file), "image": image}
    exec(snippet[1], names)
    for masks in (names["masks"], *(frcnn.load(file, f"runtime={each}")(image).masks for each in RUNTIMES)):
        assert np.shape(masks) == expected.masks.shape and (masks != expected.masks).sum() <= 2
    assert_the_check_notices_a_wrong("box_masks", file, trained_masks, *tiles)


def test_rotated_boxes_are_pytorchs(trained_rotated, tmp_path):
    settings = [SURE, "roi_head.cascade_min_score=0.05"]
    file = frcnn.export(trained_rotated.path, *settings, out=tmp_path / "rotated.onnx")
    image = drawn_image(trained_rotated)
    expected = frcnn.load(trained_rotated.path, *settings)(image)
    assert len(expected.scores)
    for runtime in RUNTIMES:
        session = start_session(file.read_bytes(), runtime)
        boxes, _, _, corners = session(image)
        np.testing.assert_allclose(corners, expected.corners, atol=0.02)
        np.testing.assert_allclose(boxes, expected.boxes, atol=0.02)
        assert session(np.full_like(image, 20))[3].shape == (0, 4, 2)
    assert_the_check_notices_a_wrong("corners", file, trained_rotated, *settings)


def test_a_tiled_run_takes_the_whole_image(trained, tmp_path):
    settings = ["input.tile=58", "input.tile_zoom=1.1", "detection.score_threshold=0.5"]
    file = frcnn.export(trained.path, *settings, out=tmp_path / "tiled.onnx")
    image, model = with_noise(paint(*mosaic(5))), frcnn.load(trained.path, *settings)
    assert len(model(image).scores) > 20
    for runtime in RUNTIMES:
        session = start_session(file.read_bytes(), runtime)
        for pixels in (image, image[:50], image[:58, :40], np.full((100, 100, 3), 20, np.uint8)):
            (boxes, scores, labels), expected = session(pixels), model(pixels)
            assert labels.tolist() == expected.labels.tolist()
            np.testing.assert_allclose(boxes, expected.boxes, atol=0.01)
            np.testing.assert_allclose(scores, expected.scores, atol=1e-4)

    other = [*settings, "input.tile=50", "input.tile_overlap=0.4"]
    expected = frcnn.load(trained.path, *other)(image)
    np.testing.assert_allclose(frcnn.load(file, *other)(image).boxes, expected.boxes, atol=0.01)
