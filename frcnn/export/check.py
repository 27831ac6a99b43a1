"""Holding an exported graph to PyTorch's detections, in each runtime."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import onnx

from frcnn.config import Config, override_config
from frcnn.evaluation.results import overlaps
from frcnn.export.frame import Form
from frcnn.export.graph import scoring_above
from frcnn.inference.engine import Engine, detect_image
from frcnn.inference.exported import ExportedModel
from frcnn.inference.runtimes import RUNTIMES, usable_runtimes
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

SHAPES = ((1.0, 1.0), (0.45, 0.8), (1.7, 1.15))  # of the input size: kept, enlarged and reduced
MAX_PIXEL_ERROR, MAX_SCORE_ERROR = 0.05, 1e-3
MIN_AGREEING = 0.9  # rounding may part two near-equal scores at a top-k or in NMS
BEST, MIN_FOUND_AGAIN = 3, 0.5  # in lower precision, of each image's best detections


class Agreement(NamedTuple):
    agreeing: int
    total: int
    text: str


def check_export(
    graph: onnx.ModelProto,
    engine: Engine,
    form: Form,
    photos: Sequence[np.ndarray],
    exact: bool,
    progress: Progress,
) -> str:
    """At a score threshold of 0, so that there is much to compare. Each of `photos` is at most one tile.

    A graph that is not `exact` need only find PyTorch's best detections again.
    """
    config = override_config(engine.config, ["detection.score_threshold=0"])
    generated = _generated(config) if exact or not photos else []
    images = [cv2.resize(each, form.size[::-1]) if form.size else each for each in (*photos, *generated)]
    # A batch's second image differs from its first, so that mixing them up shows.
    batches = [np.stack([each, each[:, ::-1]][: 1 + form.batched]) for each in images]
    with scoring_above(engine.model, 0):
        expected = [detect_image(engine, pixels) for batch in batches for pixels in batch]
    if not any(len(each.scores) for each in expected):
        raise UserError("The model detects nothing even at a score of 0, so the export cannot be checked.")

    kinds = [f"{len(photos)} of the run's images"] * bool(photos) + [
        f"{len(generated)} generated images"
    ] * bool(generated)
    lines, runtimes = [], usable_runtimes(config.runtime)
    for done, runtime in enumerate(runtimes):
        progress("Checking", done, len(runtimes), RUNTIMES[runtime])
        got = _detect(graph, config, runtime, batches)
        if any((np.diff(each.scores) > 0).any() for each in got):
            raise _refusal(runtime, config, "does not give the best detections first")
        agreeing, total, text = (_same_detections if exact else _same_objects)(expected, got)
        if agreeing < (MIN_AGREEING if exact else MIN_FOUND_AGAIN) * total:
            raise _refusal(runtime, config, f"gives only {agreeing} of PyTorch's {total} detections")
        lines.append(f"{RUNTIMES[runtime]} matches PyTorch on {' and '.join(kinds)}: {text}.")
    progress("Checking", len(runtimes), len(runtimes))
    return "\n".join(lines)


def _detect(
    graph: onnx.ModelProto, config: Config, runtime: str, batches: Sequence[np.ndarray]
) -> list[Instances]:
    try:
        model = ExportedModel(graph, config, runtime)
        return [result for batch in batches for result in model.detect_batch(batch)]
    except Exception as error:  # each runtime raises types of its own
        reason = " ".join(str(error).split())[-200:]
        raise _refusal(runtime, config, f"cannot run the graph ({reason})") from error


def _refusal(runtime: str, config: Config, fault: str) -> UserError:
    others = [
        f" To check in {RUNTIMES[each]} alone, add runtime={each}." for each in RUNTIMES if each != runtime
    ]
    return UserError(
        f"{RUNTIMES[runtime]} {fault}. Nothing was written. The likely cause is an operation in "
        f"{config.model.backbone}.{''.join(others)}"
    )


def _same_detections(expected: Sequence[Instances], got: Sequence[Instances]) -> Agreement:
    """One image that fails makes all fail, as its size may be the cause."""
    errors = [_errors(*pair) for pair in zip(expected, got, strict=True)]
    totals = [max(len(a.scores), len(b.scores)) for a, b in zip(expected, got, strict=True)]
    for own, total in zip(errors, totals, strict=True):
        if len(own) < MIN_AGREEING * total:
            return Agreement(len(own), total, "")
    (pixels, score), agreeing = np.concatenate(errors).max(axis=0), sum(map(len, errors))
    text = f"{agreeing} of {sum(totals)} detections agree, to {pixels:.1g} px and {score:.1g} in score"
    return Agreement(agreeing, sum(totals), text)


def _same_objects(expected: Sequence[Instances], got: Sequence[Instances]) -> Agreement:
    found = [
        ((overlaps(a.boxes[:BEST], b.boxes) > 0.5) & (a.labels[:BEST, None] == b.labels)).any(axis=1)
        for a, b in zip(expected, got, strict=True)
    ]
    agreeing, total = int(np.concatenate(found).sum()), sum(map(len, found))
    return Agreement(agreeing, total, f"{agreeing} of its best {total} detections are found again")


def _errors(expected: Instances, got: Instances) -> np.ndarray:
    """`[A, 2]`: the errors in pixels and in score of the expected detections that were found."""
    errors = []
    for box, score, label in zip(expected.boxes, expected.scores, expected.labels, strict=True):
        pairs = np.stack([abs(got.boxes - box).max(axis=1), abs(got.scores - score)], axis=1)
        close = pairs[(got.labels == label) & (pairs <= [MAX_PIXEL_ERROR, MAX_SCORE_ERROR]).all(axis=1)]
        errors += close[:1].tolist()
    return np.reshape(errors, (-1, 2))


def _generated(config: Config) -> list[np.ndarray]:
    side, rng = (
        config.input.short_side if config.input.tile is None else config.input.tile / 1.7,
        np.random.default_rng(0),
    )
    return [_blotches(round(height * side), round(width * side), rng) for height, width in SHAPES]


def _blotches(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Detail at several scales. A flat area would give many anchors the same score."""
    layers = [cv2.resize(rng.random((cells, cells, 3)), (width, height)) for cells in (5, 16, 60)]
    return (np.mean(layers, axis=0) * 640 - 192).clip(0, 235).astype(np.uint8) + rng.integers(
        20, size=(height, width, 3), dtype=np.uint8
    )
