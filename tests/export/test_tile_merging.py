"""The graph's tiles and their merging, against the engine's and without a network."""

import numpy as np
import pytest

from frcnn.data.loader.tiles import tiles
from frcnn.data.loader.transforms import inference_samples
from frcnn.export import tile_merging
from frcnn.inference.runtimes import RUNTIMES
from frcnn.inference.tile_merging import merge_tiles
from frcnn.structures.instances import Instances
from tests.export.operators import in_runtime
from tests.helpers import record, settings

MOST = 60  # detections in a tile
pytestmark = pytest.mark.parametrize("runtime", RUNTIMES)


def test_tiles_lie_where_the_engine_puts_them(runtime):
    place = in_runtime(tile_merging.place_tiles, runtime, np.array([1, 1]), np.array(1), np.array(1))
    rng = np.random.default_rng(0)
    for tile, share in ((64, 0.25), (101, 0.5), (640, 0.1)):
        config = settings(f"input.tile={tile}", f"input.tile_overlap={share}").input
        exact = 3 * tile - 2 * config.overlap
        for size in [
            (1, tile),
            (tile + 1, exact),
            (exact + 1, tile),
            (9, 30000),
            *rng.integers(1, 6 * tile, (10, 2)),
        ]:
            windows, cores = place(np.array(size), np.array(tile), np.array(config.overlap))
            expected = tiles(*size, config)
            assert windows.tolist() == [list(each.window) for each in expected]
            assert (
                cores.clip(-1e6, 1e6).tolist()
                == np.clip([each.core for each in expected], -1e6, 1e6).tolist()
            )


def seen_in(window, objects, rng):
    """Return noisy detections of the `objects` that `window` shows, some of them twice, best first."""
    boxes = np.repeat(objects, 2, axis=0)
    boxes = (boxes + rng.normal(0, 1.5, boxes.shape)).clip(window[:2] * 2, window[2:] * 2)
    scores = rng.uniform(0.05, 1, len(boxes)).astype(np.float32).astype(float)
    found = Instances(boxes=(boxes * 64).round() / 64, labels=np.arange(len(boxes)) // 2 % 2, scores=scores)
    found = found[(boxes[:, 2:] - boxes[:, :2] > 2).all(axis=1) & (rng.random(len(boxes)) < 0.6)]
    return found[np.argsort(-found.scores)[:MOST]]


def test_merging_gives_the_engines_detections(runtime):
    rng, merge, extended = np.random.default_rng(0), None, 0
    cases = [((200, 260), 60, 0.25), ((150, 150), 40, 0.5), ((40, 300), 3, 0.25), ((64, 50), 9, 0.25)]
    for size, count, share in [*cases * 3, ((200, 200), 0, 0.25), ((30, 30), 0, 0.25)]:
        config = settings("input.tile=64", f"input.tile_overlap={share}").input
        samples = inference_samples([record([], size=size)], config)
        corners = rng.uniform(0, size[::-1], (count, 2))
        objects = np.hstack([corners, corners + np.exp(rng.uniform(2, 5, (count, 2)))])
        results = [seen_in(sample.window, objects, rng) for sample in samples]
        expected = merge_tiles(samples, results, config)

        windows, cores = (np.float32(each) for each in zip(*tiles(*size, config), strict=True))
        boxes, scores = (
            np.zeros((len(samples), MOST, 4), np.float32),
            np.zeros((len(samples), MOST), np.float32),
        )
        labels = np.full(scores.shape, -1)
        for tile, found in enumerate(results):
            at = tile, slice(len(found))
            boxes[at] = found.boxes - windows[tile, [0, 1, 0, 1]]
            scores[at], labels[at] = found.scores, found.labels
        inputs = boxes, scores, labels, windows, cores.clip(-1e9, 1e9), np.array(config.overlap)
        merge = merge or in_runtime(tile_merging.merge_tiles, runtime, *inputs)
        merged, places = merge(*inputs)
        assert scores[*places.T].tolist() == expected.scores.tolist()
        np.testing.assert_allclose(merged, expected.boxes, atol=1e-4)
        extended += (merged[:, 2:] - merged[:, :2] > 64).sum()
    assert extended > 20
