"""Using a run on new images."""

from collections.abc import Iterable
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.common import AnyPath, as_path, open_model, optional_path
from frcnn.errors import UserError
from frcnn.models.parts import Parts
from frcnn.outputs import Outputs, set_aside, written_by_old_predict
from frcnn.progress import Progress, silent
from frcnn.run_folder import RUNS, find_weights

if TYPE_CHECKING:
    from frcnn.inference.predictor import Predictor


def load(run: AnyPath | None, *overrides: str, parts: Parts | None = None) -> "Predictor":
    """Open a run, to call on images."""
    from frcnn.inference.predictor import Predictor
    from frcnn.reports.drawing import draw_prediction

    return Predictor(open_model(run, overrides, parts), draw_prediction)


def predict(
    run: AnyPath,
    inputs: AnyPath | Iterable[AnyPath],
    *overrides: str,
    out: AnyPath | None = None,
    draw_from: float = 0.5,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Detect objects in images, folders or videos. Returns the folder of drawings and detections.json."""
    from frcnn.inference.media import LOOKED_AT, find_media, plan_drawings
    from frcnn.reports.predictions import DETECTIONS, predict_media

    paths = [as_path(each) for each in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    folder = optional_path(out) or RUNS / "predict" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    if not paths or as_path(run).suffix.lower() in LOOKED_AT:
        raise UserError("Name the run and then the images, as in: predict runs/NAME photo.jpg")
    if folder.suffix.lower() in LOOKED_AT | {".json"} and not folder.is_dir():
        raise UserError(f"--out takes a folder, not a file such as {folder}.")
    if not 0 <= draw_from <= 1:
        raise UserError(f"--draw-from is a score from 0 to 1, such as 0.3, not {draw_from:g}.")
    files = find_media(paths)
    outputs = Outputs("predict", [find_weights(as_path(run)), *paths, *overrides])
    from_old_version = DETECTIONS in written_by_old_predict(folder) and not outputs.may_write(
        folder / DETECTIONS
    )
    outputs.claim_folder(folder, [] if from_old_version else [DETECTIONS])

    opened, media = open_model(run, overrides, parts), plan_drawings(files, folder, outputs)
    if from_old_version:
        set_aside(folder / DETECTIONS)
    if failed := predict_media(opened, media, folder, outputs, draw_from, progress):
        raise UserError(f"{failed} of the {len(media)} files could not be read. They are named above.")
    return folder
