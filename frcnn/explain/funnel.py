"""Following each labelled object through inference, to find where it was lost.

Inference is seen as a funnel. Each funnel step, such as the proposal layer's NMS, removes boxes. An object
is lost at the first step that leaves no box on it. In shapes, G is the number of objects.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from frcnn.data.loader.tiles import centred_in
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import Record
from frcnn.evaluation.overlap import MATCH_IOU, task_of
from frcnn.evaluation.results import spans
from frcnn.evaluation.voc import judge
from frcnn.explain.errors import Judged
from frcnn.inference.engine import Engine, inference_batches, results_by_image, to_results
from frcnn.stages.trace import Trace
from frcnn.structures import boxes
from frcnn.structures.instances import Instances
from frcnn.utils.progress import Progress, silent

LAST_STEPS = ("class", "box", "score", "final_nms", "max_detections", "neighbour")
SHAPE_STEPS = {"boxes": (), "masks": ("mask",), "rotated": ("rotated_box",)}


class Funnel(NamedTuple):
    """How far each object came through the funnel. The arrays have a row for each object that is scored."""

    steps: tuple[str, ...]
    passed: np.ndarray  # how many steps the object passed: all of them when it was found
    image: np.ndarray  # index into the records
    position: np.ndarray  # index into the record's objects
    labels: np.ndarray
    shapes: np.ndarray  # width and height at the input size

    def remaining(self, members: np.ndarray | slice = slice(None)) -> dict[str, int]:
        """Return how many of the objects `members` are left after each funnel step."""
        return {step: int((self.passed[members] > i).sum()) for i, step in enumerate(self.steps)}


class Followed(NamedTuple):
    """One image's detections, and how far each of its objects came. The fields are as in `Funnel`."""

    result: Instances
    steps: tuple[str, ...]
    passed: np.ndarray
    shapes: np.ndarray


def follow_objects(engine: Engine, records: Sequence[Record], progress: Progress = silent) -> list[Followed]:
    """Return the same detections as `detect_records`, together with the fate of each labelled object.

    An object passes the last step if its upright box is found at any score. `at_threshold` adds more steps.
    """
    found: list[tuple[TransformedSample, Instances]] = []
    steps: tuple[str, ...] = ()
    passed = {record.id: np.zeros(len(record.objects.boxes), int) for record in records}
    shapes = {record.id: np.zeros((len(record.objects.boxes), 2)) for record in records}
    for spec, batch in inference_batches(engine, inference_samples(records, engine.config.input), progress):
        with engine.runtime.inference():
            trace = engine.model.trace(batch.images, batch.sizes)
        steps = (*trace.steps, *LAST_STEPS)
        for position, (sample, result) in enumerate(to_results(spec, trace.filtered.detections)):
            found.append((sample, result))
            own = centred_in(sample.record.objects.boxes, sample.core)
            passed[sample.record.id][own] = _steps_passed(
                sample, own, result, tree_map(itemgetter(position), trace)
            )
            corners = sample.crop.move_boxes(sample.record.objects.boxes[own])
            shapes[sample.record.id][own] = corners[:, 2:] - corners[:, :2]

    results = results_by_image(found, engine.config)
    for record in records:  # the evaluator alone decides what was found
        passed[record.id][_found(results[record.id], record.objects)] = len(steps)
    return [Followed(results[record.id], steps, passed[record.id], shapes[record.id]) for record in records]


def collect_funnel(records: Sequence[Record], followed: Sequence[Followed]) -> Funnel:
    """Join the results of `follow_objects` for all images, keeping only the objects that are scored."""
    rows = []
    for number, (record, image) in enumerate(zip(records, followed, strict=True)):
        own = np.flatnonzero(record.objects.scored)
        rows.append(
            (image.passed[own], np.full(len(own), number), own, record.objects.labels[own], image.shapes[own])
        )
    return Funnel(followed[0].steps, *(np.concatenate(column) for column in zip(*rows, strict=True)))


def at_threshold(funnel: Funnel, judged: Judged, score: float) -> Funnel:
    """Return the funnel with a step for the threshold `score`, and then one for any mask or rotated box.

    The objects that pass every step are exactly those that have a true positive at that threshold.
    """
    steps, threshold = (*funnel.steps, "threshold", *SHAPE_STEPS[task_of([judged.found])]), len(funnel.steps)
    scores, box_scores = judged.gt_scores[judged.objects.scored], judged.gt_box_scores[judged.objects.scored]
    passed = np.select(
        [scores >= score, box_scores >= score, scores >= 0],
        [len(steps), threshold + 1, threshold],
        funnel.passed,
    )
    return funnel._replace(steps=steps, passed=passed)


def follow_training(engine: Engine, records: Sequence[Record], progress: Progress = silent) -> dict[str, int]:
    """Run the training pass on the records, and count the objects that each stage matched or sampled."""
    counts: dict[str, int] = {}
    samples = inference_samples(records, engine.config.input)
    for spec, batch in inference_batches(engine, samples, progress, with_targets=True):
        with torch.no_grad(), engine.runtime.inference():
            known = batch.gt.replace(labels=batch.gt.labels.clamp(max=engine.model.num_classes - 1))
            gt_matched = {"objects": known.valid, **engine.model(batch._replace(gt=known)).gt_matched}
        by_sample = zip(spec.samples, known.boxes.cpu().numpy(), known.valid.cpu().numpy(), strict=True)
        own = np.stack(
            [
                valid & centred_in(sample.crop.inverse().move_boxes(each), sample.core)
                for sample, each, valid in by_sample
            ]
        )
        counts = {
            name: counts.get(name, 0) + int(mask.cpu().numpy()[own].sum())
            for name, mask in gt_matched.items()
        }
    return counts


def _found(result: Instances, objects: Instances) -> np.ndarray:
    """Return the indices of the objects whose upright box has a true positive."""
    verdicts = judge(result, objects)
    return verdicts.object_index[verdicts.true]


def _steps_passed(sample: TransformedSample, own: np.ndarray, result: Instances, trace: Trace) -> np.ndarray:
    """Return how many funnel steps each of the objects in the mask `own` passed.

    An object that was detected in this image or tile passes every step except the last. The last step is
    decided after the tiles are merged.
    """
    objects = sample.record.objects
    passed = np.full(len(objects.boxes), len(trace.steps) + len(LAST_STEPS) - 1)
    missed = np.setdiff1d(np.flatnonzero(own & objects.scored), _found(result, objects))

    device = trace.origins.device
    most = max(len(trace.origins), *(len(step.boxes) for step in trace.steps.values()))
    for chunk in (missed[span] for span in spans(len(missed), most)):
        gt_boxes = torch.from_numpy(sample.crop.move_boxes(objects.boxes[chunk])).float().to(device)
        checks = _checks(gt_boxes, torch.from_numpy(objects.labels[chunk]).to(device), trace)
        passed[chunk] = torch.stack(checks).cumprod(dim=0).sum(dim=0).cpu().numpy()
    return passed[own]


def _checks(gt_boxes: Tensor, gt_labels: Tensor, trace: Trace) -> list[Tensor]:
    """Return, for each funnel step except the last, a mask `[G]` of the objects that a box still covers."""

    def covers(other: Tensor) -> Tensor:
        return boxes.iou(gt_boxes, other) >= MATCH_IOU

    def any_of(mask: Tensor) -> Tensor:
        return mask.any(dim=1)

    filtered = trace.filtered
    candidates, confident, final = filtered.candidates, filtered.confident, filtered.detections
    on_object = covers(candidates.boxes) & candidates.valid
    right_class = candidates.labels == gt_labels[:, None]
    good = on_object & right_class

    # If an object has no confident candidate of its class, blame the class, then the box, then the score.
    complete = any_of(good & confident)
    misnamed = any_of(on_object & ~right_class & confident)
    moved_off = any_of(covers(trace.origins) & right_class & confident) | ~any_of(good)
    return [
        *(any_of(covers(step.boxes) & step.alive) for step in trace.steps.values()),
        complete | ~misnamed,
        complete | ~moved_off,
        complete,
        any_of(good & filtered.survives_nms),
        any_of(covers(final.boxes) & final.valid & (final.labels == gt_labels[:, None])),
    ]
