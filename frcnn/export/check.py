"""Checking that an exported graph gives the same detections as PyTorch, in each installed runtime."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import torch

from frcnn.config import Config, with_settings
from frcnn.data.loader.batches import make_batch
from frcnn.data.loader.transforms import inference_samples
from frcnn.data.records import Record
from frcnn.evaluation.results import overlaps
from frcnn.export.graph import scoring_above
from frcnn.export.processing import InputForm
from frcnn.inference.engine import Engine, inference_specs, results_by_image
from frcnn.inference.exported import ExportedModel, merges_tiles
from frcnn.inference.runtimes import RUNTIMES, usable_runtimes
from frcnn.structures import rotated
from frcnn.structures.instances import NO_OBJECTS, Instances
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress

# The heights and widths of the generated images, as multiples of the input size. The graph must keep the
# size of the first, enlarge the second and shrink the third.
SHAPES = ((1.0, 1.0), (0.45, 0.8), (1.7, 1.15))
IN_TILES = (1.3, 1.6)  # the size of one more image, in tiles, for a graph that merges tiles
MAX_PIXEL_ERROR, MAX_SCORE_ERROR, MAX_MASK_ERROR = 0.05, 1e-3, 0.02  # the last is in a mask's probabilities
MIN_AGREEING = 0.9  # not all, because rounding can reorder near-equal scores in a top-k or in NMS
BEST, MIN_FOUND_AGAIN = 3, 0.5  # fp16 and int8 must find this share of each image's `BEST` detections
MIN_IOU = 0.5  # with which the box, and the mask or the rotated box, count as found again


class Agreement(NamedTuple):
    agreeing: int
    total: int
    text: str


def check_export(
    graph: onnx.ModelProto,
    engine: Engine,
    form: InputForm,
    photos: Sequence[np.ndarray],
    exact: bool,
    progress: Progress,
) -> str:
    """Compare the graph with PyTorch at a score threshold of 0, and return one line for each runtime.

    Args:
        graph: The exported model.
        engine: The PyTorch model that it was made from.
        form: The form of the graph's input.
        photos: Real images to compare on, each no larger than one tile. Generated images are added.
        exact: Whether boxes, scores and masks must agree closely. Otherwise the graph need only find the
            objects that PyTorch is most sure of, which suits fp16 and int8.
        progress: Reports which runtime is being checked.

    Raises:
        UserError: A runtime cannot run the graph, or gives other detections.
    """
    config = with_settings(engine.config, {"detection.score_threshold": 0})
    generated = _generated(config) if exact or not photos else []
    if generated and config.input.tile and merges_tiles(graph):
        height, width = (round(side * config.input.tile) for side in IN_TILES)
        generated.append(_blotches(height, width, np.random.default_rng(1)))
    images = [cv2.resize(each, form.size[::-1]) if form.size else each for each in (*photos, *generated)]
    # The second image of a batch is the first one mirrored, so that a graph that mixes them up is caught.
    batches = [np.stack([each, each[:, ::-1]][: 1 + form.batched]) for each in images]
    with scoring_above(engine.model, 0):
        expected = [_detect_in_pytorch(engine, pixels) for batch in batches for pixels in batch]
    if not any(map(len, expected)):
        raise UserError(
            "The model detects nothing even at a score threshold of 0, so the export cannot be checked. "
            "Check that its training succeeded, with frcnn eval."
        )

    counts = {"of the run's images": len(photos), "generated images": len(generated)}
    checked_on = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    lines, runtimes = [], usable_runtimes(config.runtime)
    for done, runtime in enumerate(runtimes):
        progress("Checking", done, len(runtimes), RUNTIMES[runtime])
        got = _detect(graph, config, runtime, batches)
        if any((np.diff(each.scores) > 0).any() for each in got):
            raise _refusal(runtime, config, "does not give the best detections first")
        found = (_same_detections if exact else _same_objects)(expected, got)
        if found.agreeing < (MIN_AGREEING if exact else MIN_FOUND_AGAIN) * found.total:
            raise _refusal(
                runtime, config, f"gives only {found.agreeing} of PyTorch's {found.total} detections"
            )
        lines.append(f"{RUNTIMES[runtime]} matches PyTorch on {checked_on}: {found.text}.")
    progress("Checking", len(runtimes), len(runtimes))
    return "\n".join(lines)


def _detect_in_pytorch(engine: Engine, pixels: np.ndarray) -> Instances:
    """Return the engine's detections in one image. Their masks stay as probabilities, as in the graph."""
    model, config, runtime = engine
    record, found = Record(0, None, len(pixels), pixels.shape[1], 1, NO_OBJECTS), []
    for spec in inference_specs(inference_samples([record], config.input), config, runtime):
        batch = make_batch(spec, False, lambda _: pixels)
        with runtime.inference():
            detections = model.detect(batch.images, batch.sizes).unstack()
        found += [
            (sample, sample.to_image(own)) for sample, own in zip(spec.samples, detections, strict=True)
        ]
    return results_by_image(found, config)[record.id]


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
        f" To check only in {RUNTIMES[each]}, add runtime={each}." for each in RUNTIMES if each != runtime
    ]
    return UserError(
        f"{RUNTIMES[runtime]} {fault}. Nothing was written. The likely cause is an operation in the backbone "
        f"{config.model.backbone}.{''.join(others)}"
    )


def _same_detections(expected: Sequence[Instances], got: Sequence[Instances]) -> Agreement:
    """Count the detections whose fields all agree.

    If too few detections agree in one image, only that image's counts are returned. The check then fails,
    because the graph may be wrong for all images of that size.
    """
    errors = [_errors(*pair) for pair in zip(expected, got, strict=True)]
    totals = [max(len(a), len(b)) for a, b in zip(expected, got, strict=True)]
    for own, total in zip(errors, totals, strict=True):
        if len(own) < MIN_AGREEING * total:
            return Agreement(len(own), total, "")
    (pixels, score, mask), agreeing = np.concatenate(errors).max(axis=0), sum(map(len, errors))
    text = f"{agreeing} of {sum(totals)} detections agree within {pixels:.1g} px and {score:.1g} in score"
    has_masks = expected[0].box_masks is not None
    return Agreement(agreeing, sum(totals), text + f", and their masks within {mask:.1g}" * has_masks)


def _same_objects(expected: Sequence[Instances], got: Sequence[Instances]) -> Agreement:
    """Count how many of the best expected detections overlap a detection of the same class."""
    found = [_show_one_object(a[:BEST], b).any(axis=1) for a, b in zip(expected, got, strict=True)]
    is_found = np.concatenate(found)
    agreeing, total = int(is_found.sum()), len(is_found)
    return Agreement(agreeing, total, f"{agreeing} of PyTorch's best {total} detections are found again")


def _show_one_object(a: Instances, b: Instances) -> np.ndarray:
    """Return whether each pair `[A, B]` has the same class, and overlaps enough in every field."""
    same = (a.labels[:, None] == b.labels) & (overlaps(a.boxes, b.boxes) > MIN_IOU)
    if a.corners is not None:
        same &= rotated.iou(*(torch.tensor(each.corners).float() for each in (a, b))).numpy() > MIN_IOU
    if a.box_masks is not None:
        masks = a.box_masks[:, None], b.box_masks
        same &= np.minimum(*masks).sum((2, 3)) >= MIN_IOU * np.maximum(*masks).sum((2, 3))
    return same


def _errors(expected: Instances, got: Instances) -> np.ndarray:
    """Return the errors `[A, 3]` in pixels, in score and in the mask, of each detection that agrees."""
    errors = []
    for index in range(len(expected)):
        own = expected[index]
        near = got[(got.labels == own.labels) & (abs(got.boxes - own.boxes).max(axis=1) <= MAX_PIXEL_ERROR)]
        boxes, corners, scores, masks = (
            _largest_differences(own, near, name) for name in ("boxes", "corners", "scores", "box_masks")
        )
        rows = np.stack([np.maximum(boxes, corners), scores, masks], axis=1)
        errors += rows[(rows <= [MAX_PIXEL_ERROR, MAX_SCORE_ERROR, MAX_MASK_ERROR]).all(axis=1)][:1].tolist()
    return np.reshape(errors, (-1, 3))


def _largest_differences(one: Instances, others: Instances, field: str) -> np.ndarray:
    """Return how far each of the `others` is from `one` detection in a field. An absent field gives 0."""
    if getattr(one, field) is None:
        return np.zeros(len(others))
    differences = abs(getattr(others, field) - getattr(one, field))
    return differences.max(axis=tuple(range(1, differences.ndim)))


def _generated(config: Config) -> list[np.ndarray]:
    """Return one generated image for each of `SHAPES`. With tiles, each fits into one tile."""
    side = config.input.short_side if config.input.tile is None else config.input.tile / np.max(SHAPES)
    rng = np.random.default_rng(0)
    return [_blotches(round(height * side), round(width * side), rng) for height, width in SHAPES]


def _blotches(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Return random detail at several scales, because a flat area would give many anchors the same score."""
    layers = [cv2.resize(rng.random((cells, cells, 3)), (width, height)) for cells in (5, 16, 60)]
    blotches = (np.mean(layers, axis=0) * 640 - 192).clip(0, 235).astype(np.uint8)
    return blotches + rng.integers(20, size=blotches.shape, dtype=np.uint8)
