"""Compare a run's AP50 on its validation images with its AP50 on one large mosaic of them, by tiles.

The arguments are the run and the settings for the tiles, such as input.tile=384. All images must have the
same size. The exit status is 1 if the two scores differ by more than `TOLERANCE`.
"""

import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import frcnn
from frcnn.data.images.decoding import record_pixels
from frcnn.evaluation.metrics import score
from frcnn.inference.engine import detect_image, detect_records, detection_limit
from frcnn.inference.trained import open_run
from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances
from frcnn.utils.progress import silent
from scripts.stress.common import megabytes, reset_peak

TOLERANCE = 0.03

run, *tiling = sys.argv[1:]
trained = open_run(Path(run), [], silent)
engine, dataset = trained.engine, trained.dataset
split = dataset.splits["val"]
results = detect_records(engine, split.records)
alone = score(split, results, dataset.classes, detection_limit(split.records, engine.config))["ap50"]

columns, (height, width) = math.isqrt(len(split.records)), (split.records[0].height, split.records[0].width)
pixels = np.zeros((math.ceil(len(split.records) / columns) * height, columns * width, 3), np.uint8)
parts = []
for number, record in enumerate(split.records):
    x, y = number % columns * width, number // columns * height
    pixels[y : y + height, x : x + width] = record_pixels(record)
    parts.append(record.objects.transformed(GeometricTransform(offset=(x, y))))
objects = Instances.concatenate(parts)
whole = [replace(split.records[0], height=pixels.shape[0], width=pixels.shape[1], objects=objects)]

detector = frcnn.load(run, *tiling)
reset_peak()
before, found = megabytes("VmRSS"), detect_image(detector.engine, pixels)
extra, limit = megabytes("VmHWM") - before, detection_limit(whole, detector.config)
tiled = score(split._replace(records=whole), [found], dataset.classes, limit)["ap50"]
print(f"AP50 {alone:.3f} one by one, {tiled:.3f} at {pixels.shape[1]}×{pixels.shape[0]}: {extra:.0f} MB")
sys.exit(abs(tiled - alone) > TOLERANCE)
