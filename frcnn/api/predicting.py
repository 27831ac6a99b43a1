"""The public functions that use a trained model on new images."""

import logging
from collections.abc import Iterable
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from frcnn.api.common import AnyPath, as_path, open_any_model, optional_path
from frcnn.models.parts import Parts
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress, silent
from frcnn.weights.run_folder import RUNS, find_weights

if TYPE_CHECKING:
    from frcnn.predict.addresses import Address
    from frcnn.predict.predictor import Predictor

log = logging.getLogger(__name__)


def load(run: AnyPath | None, *overrides: str, parts: Parts | None = None) -> "Predictor":
    """Open a trained model, and return a detector that can be called on images and videos.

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
    inputs: AnyPath | int | Iterable[AnyPath | int],
    *overrides: str,
    out: AnyPath | None = None,
    draw_from: float | None = None,
    captions: bool = True,
    track: bool = False,
    stride: int = 1,
    reconnect: float = 60,
    format: str | None = None,
    threshold: float | None = None,
    parts: Parts | None = None,
    progress: Progress = silent,
) -> Path:
    """Detect objects in images and videos, and return the folder with the drawings and the lists.

    After Ctrl-C or SIGTERM, earlier results stay as they were, and the work so far is kept as partial files.
    For a live source, either signal is the normal end.

    Args:
        run: A run folder, a weights file or an exported .onnx file.
        inputs: An image, a video or a folder of them, or several such paths. It may also be one
            camera's number or one stream's URL.
        *overrides: Settings as "key=value" strings, such as "input.tile=800".
        out: The folder for the results. The default is a new folder in runs/predict/.
        draw_from: The lowest score to draw and count. The default is the run's best threshold by F1.
        captions: Whether the drawings show each detection's class and score.
        track: Whether to give each object in a video an id, and count the tracks.
        stride: The step from one used frame of a video to the next.
        reconnect: For how many seconds to try to reopen a live source that has broken.
        format: Write pre-labels in this format, instead of drawings and detections.json. It is one of coco,
            yolo, voc, dota, cvat, labelstudio and labelme.
        threshold: The lowest score of a pre-label. The default is the run's best threshold by F1.
        parts: The custom parts that the model was trained with, if it had any.
        progress: A function that is called with `(task, done, total, detail)` as the work advances.

    Raises:
        UserError: An argument is wrong, or a file could not be read. The other files' results are written.

    Example:
        folder = frcnn.predict("runs/NAME", ["photos/", "clip.mp4"], out="results")
    """
    from frcnn.inference.opening import open_model
    from frcnn.predict.frames import check_video_options
    from frcnn.predict.interruption import stopping_at_progress
    from frcnn.predict.media import find_media
    from frcnn.predict.prelabelling import claim_dataset, scratch_folder, write_prelabels
    from frcnn.predict.results import Job, claim_results, write_results, write_stream_results
    from frcnn.predict.saved_frames import with_saved_frames

    given = [inputs] if isinstance(inputs, str | PathLike | int) else list(inputs)
    now = f"{datetime.now():%Y%m%d-%H%M%S-%f}"[:-3]
    folder = optional_path(out) or RUNS / "predict" / now
    _check_arguments(run, given, folder, draw_from, format, threshold, track)
    check_video_options(stride, track, reconnect)
    address = _only_address(given)
    paths = [] if address else [as_path(str(each)) for each in given]
    media = [] if address else find_media(paths, hide_full_paths=format is not None)
    if (track or stride > 1) and not (address or any(file.is_video for file in media)):
        log.warning("--track and --stride apply only to videos, and there is none among the inputs.")
    # These words tell one call's results from another's. A stream never shows the same thing twice.
    words: list[Path | str] = [*paths, *[now] * bool(address), *[f"stride={stride}"] * (stride > 1)]

    if format is None:
        outputs = Outputs("predict", [find_weights(as_path(run)), *words, *overrides, *["track"] * track])
        claim_results(folder, outputs, replaces=not address)
        job = Job(open_any_model(run, overrides, parts), folder, outputs, draw_from, captions, stride, track)
        if address:
            write_stream_results(job, address, reconnect, progress)
            return folder
        with stopping_at_progress(progress, folder) as progress:
            failed = write_results(job, media, paths, progress)
    else:
        opened = open_model(as_path(run), overrides, parts, min_score=threshold)
        destination = claim_dataset(format, folder, words, media, opened)
        with scratch_folder(destination) as scratch:
            images, failed = with_saved_frames(
                [address] if address else media, scratch, stride, reconnect, progress
            )
            with stopping_at_progress(progress, folder) as progress:
                failed += write_prelabels(opened, destination, paths, images, threshold, progress)
    if failed:
        what = (
            f"{address.name} could not be read"
            if address
            else f"{failed} of the {len(media)} files could not be read"
        )
        raise UserError(f"{what}. The warnings give each reason.")
    return folder


def _only_address(inputs: list[AnyPath | int]) -> "Address | None":
    """Return the camera or the stream among the inputs, or None if all of them are paths."""
    from frcnn.predict.addresses import as_address

    address = next(filter(None, map(as_address, inputs)), None)
    if address and len(inputs) > 1:
        raise UserError(
            f"A camera or a stream must be the only input, but {address.name} is one of {len(inputs)}. "
            "Run a separate command for it."
        )
    return address


def _check_arguments(
    run: AnyPath,
    inputs: list[AnyPath | int],
    out: Path,
    draw_from: float | None,
    format: str | None,
    threshold: float | None,
    track: bool,
) -> None:
    from frcnn.predict.addresses import is_like_a_url
    from frcnn.predict.media import MEDIA_SUFFIXES

    is_media = as_path(run).suffix.lower() in MEDIA_SUFFIXES and not as_path(run).is_dir()
    if not inputs or is_media or is_like_a_url(run):
        raise UserError("Name the run first and then the images, as in: frcnn predict runs/NAME photo.jpg")
    if track and format is not None:
        raise UserError("Pre-labels have no tracks. Leave out either --track or --format.")
    if out.suffix.lower() in MEDIA_SUFFIXES | {".json"} and not out.is_dir():
        raise UserError(f"--out takes a folder, but {out} looks like a file name. Leave out the extension.")
    for option, score in (("--draw-from", draw_from), ("--threshold", threshold)):
        if score is not None and not 0 <= score <= 1:
            raise UserError(f"{option} must be a score from 0 to 1, such as 0.3, not {score:g}.")
    if threshold is not None and format is None:
        raise UserError(
            "--threshold applies only to the pre-labels that --format writes. Use --draw-from for the "
            "drawings and counts, or detection.score_threshold=SCORE for detections.json."
        )
