"""Measuring the AP and the latency of several versions of one model, on the same images."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from frcnn.data.images.decoding import record_pixels
from frcnn.data.records import Record
from frcnn.evaluation.coco import task_scores
from frcnn.inference.engine import AnyEngine, detect_image, detection_limit
from frcnn.structures.instances import Instances
from frcnn.utils.progress import Progress
from frcnn.utils.tables import table

MIN_SPEED_UP = 1.05  # a smaller gain is within the error of the timing


class Measured(NamedTuple):
    ap: float | None  # by the task's own overlap: of boxes, masks or rotated boxes
    ap50: float | None
    seconds: float  # the median time for one image, without decoding it


def measure_in_turns(
    engines: Mapping[str, AnyEngine], records: Sequence[Record], num_classes: int, progress: Progress
) -> dict[str, Measured]:
    """Return the AP and the latency of each engine.

    The engines take turns on each image, so that changes in the machine's speed affect all of them equally.
    """
    results: dict[str, list[Instances]] = {name: [] for name in engines}
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for done, record in enumerate(records, start=1):
        pixels = record_pixels(record)
        for name, engine in engines.items():
            start = time.perf_counter()
            results[name].append(detect_image(engine, pixels))
            seconds[name].append(time.perf_counter() - start)
        progress("Scoring", done, len(records))

    measured = {}
    for name, engine in engines.items():
        limit = detection_limit(records, engine.config)
        scores = task_scores(records, results[name], num_classes, limit).overall
        measured[name] = Measured(scores["ap"], scores["ap50"], statistics.median(seconds[name]))
    return measured


def precision_table(measured: Mapping[str, Measured], images: str) -> str:
    """Return the measurements as a table that compares each row with the first. `images` names the data."""
    baseline, *others = measured.values()
    rows = [
        [name, each.ap, each.ap50, f"{1000 * each.seconds:.0f}", f"{baseline.seconds / each.seconds:.2f}×"]
        for name, each in measured.items()
    ]
    drop = 100 * max((baseline.ap or 0) - (each.ap or 0) for each in others)
    verdict = f" The export loses {drop:.1f} points of AP." * (drop >= 1)
    header = ["", "AP", "AP50", "ms per image", "speed"]
    return f"{table(header, rows)}\nMeasured on {images}, on this CPU.{verdict}"


def int8_verdict(runtime: str, fp32: Measured, int8: Measured) -> str:
    """Return a sentence that says whether int8 is faster than fp32 in the `runtime` of this name."""
    speed = fp32.seconds / int8.seconds
    if speed >= MIN_SPEED_UP:
        return f"In {runtime} on this CPU, int8 is {speed:.2f} times as fast as fp32."
    return f"In {runtime} on this CPU, int8 is not faster than fp32. Use it only if the file must be small."
