"""Reports on fine-tuning: the scores before and after, and the classes that were dropped or not validated."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from frcnn.config import Config
from frcnn.data.records import Dataset
from frcnn.evaluation.coco import coco_scores, task_scores
from frcnn.evaluation.metrics import PREFIXES, leading, main_scores, with_prefix
from frcnn.evaluation.summary import ap_text
from frcnn.inference.engine import Engine, detect_records, detection_limit
from frcnn.models.parts import Parts
from frcnn.training.limited_scoring import detect_in_time
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import Runtime
from frcnn.weights.file import is_torchvision, load_model, read_weights
from frcnn.weights.fine_tune import matching_classes
from frcnn.weights.metadata import WeightsInfo
from frcnn.weights.migrations import read_record
from frcnn.weights.run_folder import RunFolder, find_weights

log = logging.getLogger(__name__)
LISTED_CLASSES = 8


def measure_earlier_model(
    config: Config, dataset: Dataset, parts: Parts, runtime: Runtime, progress: Progress
) -> tuple[dict[str, Any] | None, int | None]:
    """Return the entries `fine_tuning` and `scored_images` of run.json, which are None without fine-tuning.

    `fine_tuning` lists the dropped and the new classes. Its `before` has the earlier model's scores on this
    run's validation images, or None if that model knows none of the classes or cannot be built from the
    caller's parts. `scored_images` is the number of images that were scored.
    """
    if config.train.init_from is None:
        return None, None
    weights = find_weights(config.train.init_from)
    info, tensors = read_weights(weights)
    kept, before, scored = matching_classes(info.classes, dataset.classes), None, None
    if kept:
        with suppress(UserError):  # Starting from these weights will raise any error that matters.
            before, scored = _score(info, tensors, config, dataset, parts, runtime, progress)
    dropped = [name for label, name in enumerate(info.classes) if label not in kept.values()]
    return {
        "before": before,
        "dropped_classes": [] if is_torchvision(weights) else dropped,  # COCO's classes are not the user's.
        "new_classes": [name for label, name in enumerate(dataset.classes) if label not in kept],
    }, scored


def _score(
    info: WeightsInfo,
    tensors: dict[str, Tensor],
    config: Config,
    dataset: Dataset,
    parts: Parts,
    runtime: Runtime,
    progress: Progress,
) -> tuple[dict[str, float | None], int]:
    """Return the AP and AP50 of the earlier model, and the number of images that the time allowed.

    The model runs with its own input size and thresholds. Masks or rotated boxes are scored only if both
    models have them.
    """
    its_config = info.config.model_copy(update={"data": config.data, "eval": config.eval})
    its_parts = Parts(**{key: getattr(parts, key, None) for key in info.parts})
    model = load_model(tensors, its_config, len(info.classes), its_parts).to(runtime.device)
    as_it_reads = [
        replace(each, pixel_range=its_config.input.fixed_range) for each in dataset.splits["val"].records
    ]
    detect = partial(detect_records, Engine(model, its_config, runtime.in_fp32()))
    records, found = detect_in_time(detect, as_it_reads, config, progress)
    model.cpu().train()  # The new model shares the caller's parts with this one.

    labels = np.full(len(info.classes), -1)
    for new, old in matching_classes(info.classes, dataset.classes).items():
        labels[old] = new
    results = [each.replace(labels=labels[each.labels])[labels[each.labels] >= 0] for each in found]
    scoring = records, results, len(dataset.classes), detection_limit(records, its_config)
    scores = coco_scores(*scoring).overall
    if its_config.task == config.task != "boxes":
        scores |= with_prefix(task_scores(*scoring).overall, PREFIXES[config.task])
    return main_scores(scores), len(records)


def log_dropped_classes(fine_tuning: dict[str, Any]) -> None:
    """Warn about the classes that the earlier model detects and the new one will not."""
    if dropped := fine_tuning["dropped_classes"]:
        log.warning(
            "The new model drops these classes of the earlier one, because the new data does not have them: "
            "%s. To keep them, train on the earlier data too, with the same data.rename, data.drop and "
            "data.ignore as the earlier run.",
            _listed(dropped),
        )


def log_fine_tuning_result(run: RunFolder) -> float | None:
    """Log the scores before and after, and the classes that were dropped or could not be validated.

    Returns:
        How much fine-tuning raised AP, or None if the earlier model has no score for this run's task.
    """
    if not (fine_tuning := read_record(run)["fine_tuning"]):
        return None
    metrics = json.loads(run.metrics.read_bytes())
    gain = None
    if before := fine_tuning["before"]:
        new, after = fine_tuning["new_classes"], {key: metrics[key] for key in before}
        is_same_task = after.keys() == main_scores(metrics).keys()
        if is_same_task and after["ap"] is not None:
            gain = leading(after)["ap"] - (leading(before)["ap"] or 0)
        log.info(
            "On the same validation images, the %s are %s before fine-tuning, and %s after it.%s",
            "scores" if is_same_task else "scores of the upright boxes",
            ap_text(before),
            ap_text(after),
            f" These classes are new, so the earlier model scored 0: {_listed(new)}." if new else "",
        )
    else:
        log.info("There is no score from before fine-tuning for these classes and validation images.")
    log_dropped_classes(fine_tuning)
    if unvalidated := [name for name, scores in metrics["per_class"].items() if not scores["objects"]]:
        log.warning(
            "These classes could not be validated, because no scored image holds them: %s. The model may "
            "have become worse at them.",
            _listed(unvalidated),
        )
    return gain


def _listed(names: Sequence[str]) -> str:
    more = len(names) - LISTED_CLASSES
    return ", ".join(names[:LISTED_CLASSES]) + (f" and {more} more" if more > 0 else "")
