"""Holding an exported graph to PyTorch's detections."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import cv2
import numpy as np
import onnx
import onnxruntime
from torch import Tensor

from frcnn.errors import UserError
from frcnn.evaluation.results import Result
from frcnn.export.frame import THRESHOLD
from frcnn.inference.engine import Engine, detect_image
from frcnn.models.detector import Detector
from frcnn.progress import Progress

SHAPES = ((1.0, 1.0), (0.45, 0.8), (1.7, 1.15))  # of the input size: kept, enlarged and reduced
MAX_PIXEL_ERROR, MAX_SCORE_ERROR = 0.05, 1e-3
MIN_AGREEING = 0.9  # rounding may part two near-equal scores at a top-k or in NMS


@contextmanager
def scoring_above(model: Detector, threshold: float | Tensor) -> Iterator[None]:
    usual = model.detection_layer
    model.detection_layer = replace(usual, score_threshold=threshold)
    try:
        yield
    finally:
        model.detection_layer = usual


def check_export(graph: onnx.ModelProto, engine: Engine, progress: Progress) -> str:
    """At three sizes and a score threshold of 0, so that there is much to compare, and then at 1."""
    config, rng = engine.config, np.random.default_rng(0)
    side = config.input.short_side if config.input.tile is None else config.input.tile / 1.7
    images = [_blotches(round(height * side), round(width * side), rng) for height, width in SHAPES]
    trials = [(0, images), (1, images[:1])]
    errors, total = [], 0
    for threshold, own in trials:
        session = _session(graph, threshold)
        for pixels in own:
            with scoring_above(engine.model, threshold):
                expected, got = detect_image(engine, pixels), Result(*session.run(None, {"image": pixels}))
            total += len(expected.scores)
            errors.append(_agreeing(expected, got))
            if len(errors[-1]) < MIN_AGREEING * max(len(expected.scores), len(got.scores)):
                raise UserError(
                    f"At {pixels.shape[1]}×{pixels.shape[0]}, ONNX Runtime gives only {len(errors[-1])} of "
                    f"PyTorch's {len(expected.scores)} detections, among {len(got.scores)}. Nothing was "
                    f"written. The likely cause is an operation in {config.model.backbone}."
                )
            progress("Checking", len(errors), len(images) + 1)

    agreeing = np.concatenate(errors)
    if not len(agreeing):
        raise UserError("The model detects nothing even at a score of 0, so the export cannot be checked.")
    pixel_error, score_error = agreeing.max(axis=0)
    return (
        f"ONNX Runtime matches PyTorch at {len(images)} image sizes and with nothing detected: "
        f"{len(agreeing)} of {total} detections agree, to {pixel_error:.1g} px "
        f"and {score_error:.1g} in score."
    )


def _blotches(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Detail at several scales. A flat area would give many anchors the same score."""
    layers = [cv2.resize(rng.random((cells, cells, 3)), (width, height)) for cells in (5, 16, 60)]
    return (np.mean(layers, axis=0) * 640 - 192).clip(0, 235).astype(np.uint8) + rng.integers(
        20, size=(height, width, 3), dtype=np.uint8
    )


def _session(graph: onnx.ModelProto, threshold: float) -> onnxruntime.InferenceSession:
    changed = deepcopy(graph)
    next(each for each in changed.graph.initializer if each.name == THRESHOLD).float_data[0] = threshold
    return onnxruntime.InferenceSession(changed.SerializeToString(), providers=["CPUExecutionProvider"])


def _agreeing(expected: Result, got: Result) -> np.ndarray:
    """`[A, 2]`: the errors in pixels and in score of the expected detections that were found."""
    errors = []
    for box, score, label in zip(*expected, strict=True):
        pairs = np.stack([abs(got.boxes - box).max(axis=1), abs(got.scores - score)], axis=1)
        close = pairs[(got.labels == label) & (pairs <= [MAX_PIXEL_ERROR, MAX_SCORE_ERROR]).all(axis=1)]
        errors += close[:1].tolist()
    return np.reshape(errors, (-1, 2))
