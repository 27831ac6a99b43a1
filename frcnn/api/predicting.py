"""The public functions that use a trained model on new images."""

from collections.abc import Iterable
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.common import AnyPath, as_path, open_any_model, optional_path
from frcnn.config import as_overrides
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import RUNS, find_weights

if TYPE_CHECKING:
    from frcnn.predict.predictor import Predictor


def load(run: AnyPath | None, *overrides: str, parts: Parts | None = None) -> "Predictor":
    """Open a trained model, and return a detector that can be called on images.

    Args:
        run: A run folder, a weights file, an exported .onnx file, or None for the newest run in runs/.
        *overrides: Settings as "key=value" strings, such as "input.tile=800".
        parts: The custom parts that the model was trained with, if it had any.

    Example:
        detector = frcnn.load("runs/NAME")
        boxes, scores, labels, names = detector("photo.jpg")
    """
    from frcnn.predict.predictor import Predictor

    return Predictor(open_any_model(run, overrides, parts))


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
    """Detect objects in images and videos, and return the folder with the drawings and detections.json.

    After Ctrl-C or SIGTERM, earlier results stay as they were, and the work so far is kept as partial files.

    Args:
        run: A run folder, a weights file or an exported .onnx file.
        inputs: An image, a video or a folder of them, or several such paths.
        *overrides: Settings as "key=value" strings, such as "input.tile=800".
        out: The folder for the results. The default is a new folder in runs/predict/.
        draw_from: The lowest score to draw. The default is the run's best threshold by F1.
        format: Write pre-labels in this format, instead of drawings and detections.json. It is one of coco,
            yolo, voc, cvat, labelstudio and labelme.
        threshold: The lowest score of a pre-label. The default is the run's best threshold by F1.
        parts: The custom parts that the model was trained with, if it had any.
        progress: A function that is called with `(task, done, total, detail)` as the work advances.

    Raises:
        UserError: An argument is wrong, or a file could not be read. The other files' results are written.

    Example:
        folder = frcnn.predict("runs/NAME", ["photos/", "clip.mp4"], out="results")
    """
    from frcnn.predict.interruption import stopping_at_progress
    from frcnn.predict.media import find_media
    from frcnn.predict.prelabelling import claim_dataset, write_prelabels
    from frcnn.predict.results import claim_results, write_results

    paths = [as_path(each) for each in ([inputs] if isinstance(inputs, str | PathLike) else inputs)]
    folder = optional_path(out) or RUNS / "predict" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    _check_arguments(as_path(run), paths, folder, draw_from, format, threshold)
    media = find_media(paths, hide_full_paths=format is not None)

    if format is None:
        outputs = Outputs("predict", [find_weights(as_path(run)), *paths, *overrides])
        claim_results(folder, outputs)
        opened = open_any_model(run, overrides, parts)
        with stopping_at_progress(progress, folder) as progress:
            failed = write_results(opened, media, paths, folder, outputs, draw_from, progress)
    else:
        opened = open_any_model(run, overrides, parts)
        if threshold is not None and threshold < opened.engine.config.detection.score_threshold:
            opened = open_any_model(
                run, [*overrides, *as_overrides({"detection.score_threshold": threshold})], parts
            )
        destination = claim_dataset(format, folder, paths, media, opened.info.classes)
        with stopping_at_progress(progress, folder) as progress:
            failed = write_prelabels(opened, destination, paths, media, threshold, progress)
    if failed:
        raise UserError(
            f"{failed} of the {len(media)} files could not be read. The warnings give each reason."
        )
    return folder


def _check_arguments(
    run: Path,
    inputs: list[Path],
    out: Path,
    draw_from: float | None,
    format: str | None,
    threshold: float | None,
) -> None:
    from frcnn.predict.media import MEDIA_SUFFIXES

    if not inputs or (run.suffix.lower() in MEDIA_SUFFIXES and not run.is_dir()):
        raise UserError("Name the run first and then the images, as in: frcnn predict runs/NAME photo.jpg")
    if out.suffix.lower() in MEDIA_SUFFIXES | {".json"} and not out.is_dir():
        raise UserError(f"--out takes a folder, but {out} looks like a file name. Leave out the extension.")
    for option, score in (("--draw-from", draw_from), ("--threshold", threshold)):
        if score is not None and not 0 <= score <= 1:
            raise UserError(f"{option} must be a score from 0 to 1, such as 0.3, not {score:g}.")
    if threshold is not None and format is None:
        raise UserError(
            "--threshold applies only to the pre-labels that --format writes. Use --draw-from for the "
            "drawings, or detection.score_threshold=SCORE for detections.json."
        )
