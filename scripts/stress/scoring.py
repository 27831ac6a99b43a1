"""Measure scoring's time and memory at LVIS's size: 20,000 images, 1,200 classes, 300 detections each."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from frcnn.data.records import Record, Split
from frcnn.evaluation.metrics import score
from frcnn.evaluation.result_reader import read_results
from frcnn.evaluation.thresholds import best_threshold
from frcnn.explain.errors import errors_at, judge_split
from frcnn.explain.eval_files import write_eval_files
from frcnn.structures.instances import Instances
from frcnn.utils.outputs import Outputs
from scripts.stress.common import megabytes, reset_peak

IMAGES, CLASSES, DETECTIONS, OBJECTS, LIMIT_MB = 20_000, 1200, 300, 12, 3000
peaks: list[float] = []


def draw_image(number: int) -> tuple[Record, Instances]:
    """Generate an image's objects and detections. Five detections are near each object, the rest random."""
    rng = np.random.default_rng(number)
    corners = rng.uniform(0, 400, (DETECTIONS, 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 200, (DETECTIONS, 2))])
    labels = (CLASSES * rng.random(DETECTIONS) ** 3).astype(np.int64)  # a long tail
    gt = boxes[:OBJECTS].copy()
    objects = Instances.labelled(gt, labels[:OBJECTS].copy())
    boxes[: 5 * OBJECTS] = np.tile(gt, (5, 1)) + rng.uniform(-7, 7, (5 * OBJECTS, 4))
    labels[: 4 * OBJECTS] = np.tile(objects.labels, 4)
    scores = rng.random(DETECTIONS) * np.where(np.arange(DETECTIONS) < OBJECTS, 1, 0.4)
    return Record(number, None, 600, 600, 1, objects), Instances(boxes=boxes, scores=scores, labels=labels)


@contextmanager
def measured(task: str) -> Iterator[None]:
    reset_peak()
    start = time.process_time()
    yield
    peaks.append(megabytes("VmHWM"))
    print(
        f"{task}: {time.process_time() - start:.0f} CPU s, the process's peak {peaks[-1]:.0f} MB", flush=True
    )


records, results = map(list, zip(*map(draw_image, range(IMAGES)), strict=True))
classes = [f"class {label}" for label in range(CLASSES)]
split = Split("val", records, list(range(1, CLASSES + 1)))

with measured("scoring"):
    metrics = score(split, results, classes, DETECTIONS)
print(f"AP {metrics['ap']:.4f}, AP50 {metrics['ap50']:.4f}")
with measured("explain's threshold and confusion counts"):
    judged = judge_split(records, results)
    best_threshold(judged.outcomes(CLASSES))
    errors_at(judged, CLASSES, score=0)
    del judged
with tempfile.TemporaryDirectory() as folder:
    with measured("writing both kinds of result file"):
        write_eval_files(Outputs("eval"), Path(folder), metrics, split, results, classes, pictures=0)
    results.clear()
    for name in ("detections.json", "results"):
        with measured(f"reading {name}"):
            count = sum(len(each.scores) for each in read_results(Path(folder, name), split, classes))
        assert count == IMAGES * DETECTIONS
sys.exit(max(peaks) >= LIMIT_MB)
