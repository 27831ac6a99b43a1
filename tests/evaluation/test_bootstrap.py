from dataclasses import replace

import numpy as np
import pytest

from frcnn.evaluation.bootstrap import Scored, noise
from frcnn.evaluation.coco import coco_scores
from frcnn.structures.instances import Instances
from tests.helpers import random_boxes, record


def drawn(seed, images, jitter=2.0, model=0):
    rng, own = np.random.default_rng(seed), np.random.default_rng([seed, model, 1])
    records, results = [], []
    for image in range(images):
        boxes, labels = random_boxes(rng, 4, 100, 100).double().numpy(), rng.integers(0, 2, 4)
        records.append(record(boxes, labels, crowd=[0] * (image % 3 == 0), id=image))
        found = np.tile(boxes, (2, 1)) + np.tile(own.normal(0, jitter, (8, 2)), 2)
        results.append(Instances(boxes=found, scores=own.random(8), labels=np.tile(labels, 2)))
    return records, results


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_scores_as_its_images_written_out(seed):
    records, results = drawn(seed, 8)
    scored = Scored(records, results, 3, limit=3)
    assert scored.ap == pytest.approx(coco_scores(records, results, 3, 3).overall["ap"], abs=1e-12)

    chosen = np.random.default_rng(seed).integers(0, 8, 8)
    copies = [replace(records[i], id=number) for number, i in enumerate(chosen)]
    plain = coco_scores(copies, [results[i] for i in chosen], 3, 3).per_class
    *present, absent = scored.weighted(np.bincount(chosen, minlength=8)[None].astype(float))[0]
    assert present == pytest.approx([each["ap"] for each in plain[:2]], abs=1e-12)
    assert np.isnan(absent)


def test_the_interval_is_as_wide_as_fresh_splits_vary():
    splits = [Scored(*drawn(seed, 20), 2, 100) for seed in range(25)]
    half = np.mean([np.diff(each.interval())[0] / 2 for each in splits[:5]])
    assert half == pytest.approx(1.96 * np.std([each.ap for each in splits]), rel=0.35)
    assert Scored(*drawn(0, 2), 2, 100).interval() is None


def test_a_better_model_exceeds_the_noise_and_an_equal_one_does_not():
    first, equal, better = (Scored(*drawn(0, 30, *how), 2, 100) for how in [(2, 0), (2, 1), (0.5, 2)])
    assert 0 < abs(equal.ap - first.ap) < noise(equal, first)
    assert better.ap - first.ap > noise(better, first)
    assert noise(first, first) == 0
