"""Using a run on new images."""

import logging
from collections.abc import Iterable
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.common import AnyPath, as_path, open_model, optional_path
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.ledger import in_old_ledger
from frcnn.utils.outputs import RANKING, Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import RUNS, find_weights

if TYPE_CHECKING:
    from frcnn.predict.predictor import Predictor

log = logging.getLogger(__name__)


def load(run: AnyPath | None, *overrides: str, parts: Parts | None = None) -> "Predictor":
    """Open a run, to call on images."""
    from frcnn.predict.drawing import draw_prediction
    from frcnn.predict.predictor import Predictor

    return Predictor(open_model(run, overrides, parts), draw_prediction)


def predict(
    run: AnyPath,
    inputs: AnyPath | Iterable[AnyPath],
    *overrides: str,
    out: AnyPath | None = None,
    draw_from: float | None = None,
    format: str | None = None,
    threshold: float | None = None,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Detect objects in images, folders or videos. Returns the folder of drawings and detections.json.

    With `format`, the folder is a dataset for a labelling tool, with the detections from `threshold` up.
    """
    from frcnn.predict.media import LOOKED_AT, find_media, plan_drawings
    from frcnn.predict.predictions import DETECTIONS, predict_media
    from frcnn.predict.prelabelling import claim_dataset, write_prelabels
    from frcnn.predict.ranking import rank_images, ranking_csv

    paths = [as_path(each) for each in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    folder = optional_path(out) or RUNS / "predict" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    if not paths or as_path(run).suffix.lower() in LOOKED_AT:
        raise UserError("Name the run and then the images, as in: predict runs/NAME photo.jpg")
    if folder.suffix.lower() in LOOKED_AT | {".json"} and not folder.is_dir():
        raise UserError(f"--out takes a folder, not a file such as {folder}.")
    if draw_from is not None and not 0 <= draw_from <= 1:
        raise UserError(f"--draw-from is a score from 0 to 1, such as 0.3, not {draw_from:g}.")
    if threshold is not None and not (format and 0 <= threshold <= 1):
        raise UserError(
            "--threshold is a score from 0 to 1, such as 0.3, for the boxes that --format writes."
        )
    files = find_media(paths)
    if format is not None:
        opened = open_model(run, overrides, parts)
        if threshold is not None and threshold < opened.engine.config.detection.score_threshold:
            opened = open_model(run, [*overrides, f"detection.score_threshold={threshold}"], parts)
        target = claim_dataset(format, folder, paths, files, opened.info.classes)
        _raise_if_failed(write_prelabels(opened, target, paths, files, threshold, progress), len(files))
        return folder

    outputs = Outputs("predict", [find_weights(as_path(run)), *paths, *overrides])
    from_old_version = DETECTIONS in in_old_ledger(folder) and not outputs.may_write(folder / DETECTIONS)
    outputs.claim_folder(folder, [] if from_old_version else [DETECTIONS])

    opened, media = open_model(run, overrides, parts), plan_drawings(files, folder, outputs)
    if from_old_version:
        outputs.set_aside(folder / DETECTIONS)
    failed, results = predict_media(opened, media, folder, outputs, draw_from, progress)
    if len(results) > 1:
        ranking = outputs.claim_default(folder / RANKING)
        outputs.write(ranking, ranking_csv(rank_images(results, paths, opened.info, progress)))
        log.info("%s lists the images that are most worth labelling first.", ranking.name)
    _raise_if_failed(failed, len(media))
    return folder


def _raise_if_failed(failed: int, total: int) -> None:
    if failed:
        raise UserError(f"{failed} of the {total} files could not be read. They are named above.")
