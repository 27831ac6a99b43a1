"""Writing the usual results of `predict`: a drawing of each input, `detections.json` and `ranking.csv`."""

import filecmp
import json
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from frcnn.data.images.read_ahead import read_ahead
from frcnn.evaluation.result_files import coco_rows
from frcnn.inference.engine import AnyEngine, decoding_threads
from frcnn.inference.memory import within_memory
from frcnn.inference.opening import Opened
from frcnn.predict.captions import detection_captions
from frcnn.predict.drawing import draw_at_full_size
from frcnn.predict.media import Media
from frcnn.predict.ranking import rank_images, ranking_csv
from frcnn.predict.stream import ImageSource, Outcome, detect_files, detect_stream, threads_for
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.ledger import in_old_ledger
from frcnn.utils.outputs import RANKING, Outputs, numbered, shortened
from frcnn.utils.progress import Progress

log = logging.getLogger(__name__)
DETECTIONS = "detections.json"


class DrawnImage(NamedTuple):
    detections: Instances  # all of them, before any threshold for a class
    drawing: Image.Image


DrawDetections = Callable[[Outcome], DrawnImage]


class DetectionsFile:
    """Writes `detections.json` one image at a time. After `close`, the file is valid JSON."""

    def __init__(self, path: Path, opened: Opened[AnyEngine]) -> None:
        self._opened, self._stream = opened, path.open("w", encoding="ascii")
        self._stream.write("[")
        self.images = self.rows = 0
        self.images_at_limit: list[str] = []  # where `max_detections` may have cut confident detections

    def add(self, detections: Instances, image_id: str, **fields: Any) -> None:
        """Write one row for each detection that reaches its class's threshold. Each row gets `fields`."""
        config, info = self._opened.engine.config, self._opened.info
        confident = (detections.scores >= self._opened.confident_scores.min()).sum()
        if not config.input.tile and confident == config.detection.max_detections:
            self.images_at_limit.append(image_id)
        rows = coco_rows(self._opened.apply_class_thresholds(detections), info.category_ids, info.classes)
        if rows:
            lines = (json.dumps({"image_id": image_id, **fields, **row}) for row in rows)
            self._stream.write((",\n" if self.rows else "\n") + ",\n".join(lines))
        self.images += 1
        self.rows += len(rows)

    def close(self) -> None:
        with self._stream:
            self._stream.write("\n]\n")


def claim_results(folder: Path, outputs: Outputs) -> None:
    """Raise a `UserError` if the results would replace a file in `folder` that must be kept."""
    outputs.claim_folder(folder, [] if DETECTIONS in in_old_ledger(folder) else [DETECTIONS])


def write_results(
    opened: Opened[AnyEngine],
    media: Sequence[Media],
    inputs: Sequence[Path],
    folder: Path,
    outputs: Outputs,
    draw_from: float | None,
    progress: Progress,
) -> int:
    """Detect objects in `media` and write the results to `folder`. Return how many files could not be read.

    After an interruption, the detections so far and the unfinished video are kept as partial files.
    """
    started, file = time.perf_counter(), folder / DETECTIONS
    drawings, draw = _drawing_paths(media, folder, outputs), partial(_draw, opened, draw_from)
    with outputs.writing(file, keep_partial=True) as scratch:
        with closing(DetectionsFile(scratch, opened)) as listing:
            by_image, failed = _predict_each(opened.engine, drawings, draw, listing, outputs, progress)
        # The earlier file is kept if it may hold the results for a file that could not be read this time.
        may_hold_more = failed and file.is_file() and not filecmp.cmp(scratch, file, shallow=False)
        if may_hold_more or (DETECTIONS in in_old_ledger(folder) and not outputs.may_write(file)):
            outputs.set_aside(file)
    _report(opened, listing, draw_from, time.perf_counter() - started)

    if len(by_image) > 1:
        ranking = outputs.claim_default(folder / RANKING)
        outputs.write(ranking, ranking_csv(rank_images(by_image, inputs, opened, progress)))
        log.info("%s lists the images in the order in which to label them.", ranking.name)
    log.info("The results are in %s", folder)
    return failed


def _predict_each(
    engine: AnyEngine,
    drawings: dict[Media, Path],
    draw: DrawDetections,
    listing: DetectionsFile,
    outputs: Outputs,
    progress: Progress,
) -> tuple[dict[Path, Instances], int]:
    """Draw and list each file. Return the detections of each still image, and the number of failed files."""
    images = [file.path for file in drawings if not file.is_video]
    threads = threads_for(engine, images)
    by_image, failed = {}, 0
    with closing(read_ahead(draw, detect_files(engine, images, threads, progress), threads)) as drawn_images:
        for done, (file, target) in enumerate(drawings.items(), start=1):
            name = file.name.as_posix()
            try:
                with outputs.writing(target, file.is_video) as scratch, within_memory(str(file.path)):
                    if file.is_video:
                        _predict_video(engine, file, scratch, draw, listing, progress)
                    else:
                        drawn = next(drawn_images)()
                        drawn.drawing.save(scratch, quality=90)
                        listing.add(drawn.detections, name, file_name=str(file.path))
                        by_image[file.path] = drawn.detections
            except UserError as error:
                log.warning("%s", error)
                failed += 1
            progress("Predicting", done, len(drawings))
    return by_image, failed


def _predict_video(
    engine: AnyEngine,
    file: Media,
    target: Path,
    draw: DrawDetections,
    listing: DetectionsFile,
    progress: Progress,
) -> None:
    """Write the drawn video to `target`, and list the detections of each frame."""
    from frcnn.predict.video import Frame, VideoReader, VideoWriter  # PyAV is imported only when it is needed

    name, path = file.name.as_posix(), str(file.path)
    times: deque[float] = deque()  # of the frames that have been read and are not yet written

    def sources(video: VideoReader) -> Iterator[ImageSource]:
        for frame in video.frames():
            times.append(frame.time)
            yield ImageSource(path, partial(np.asarray, frame.pixels))

    with (
        closing(VideoReader(file.path)) as video,
        closing(VideoWriter(target, video.rate, video.pixel_aspect, path)) as writer,
    ):
        threads = decoding_threads(engine.config, engine.runtime, video.frame_pixels)
        outcomes = detect_stream(engine, sources(video), progress)
        for number, get_drawn in enumerate(read_ahead(draw, outcomes, threads)):
            drawn = get_drawn()
            writer.write(Frame(times.popleft(), np.asarray(drawn.drawing)))
            listing.add(drawn.detections, f"{name}#{number}", file_name=path, frame=number)
            progress(name, number + 1, video.length if video.length > number + 1 else 0)  # 0 means unknown
        progress(name, number + 1, number + 1)
        video.require_whole()


def _draw(opened: Opened[AnyEngine], draw_from: float | None, outcome: Outcome) -> DrawnImage:
    if isinstance(outcome, UserError):
        raise outcome
    kept = opened.apply_class_thresholds(outcome.detections)
    min_scores = opened.confident_scores[kept.labels] if draw_from is None else draw_from
    shown = kept[kept.scores >= min_scores]
    drawing = draw_at_full_size(outcome.pixels, shown, detection_captions(shown, opened.info.classes))
    return DrawnImage(outcome.detections, drawing)


def _drawing_paths(media: Sequence[Media], folder: Path, outputs: Outputs) -> dict[Media, Path]:
    """Return a path for each file's drawing that replaces no input, no other drawing and no user's file.

    The drawing of a.jpg is a.jpg, and that of a.png is a.png.jpg. A name that is taken gets a number.
    """
    inputs = {file.path.resolve() for file in media}
    drawings: dict[Media, Path] = {}
    taken: set[str] = set()
    for file in media:
        suffix = ".mp4" if file.is_video else ".jpg"
        stem = file.name.stem if file.name.suffix.lower() == suffix else file.name.name
        drawings[file] = next(
            path
            for path in numbered(folder / file.name.with_name(shortened(stem) + suffix))
            if str(path).casefold() not in taken and path.resolve() not in inputs and outputs.may_write(path)
        )
        taken.add(str(drawings[file]).casefold())
    return drawings


def _report(
    opened: Opened[AnyEngine], listing: DetectionsFile, draw_from: float | None, seconds: float
) -> None:
    detection = opened.engine.config.detection
    log.info(
        "Images and frames: %d in %.1f s. That is %.1f frames per second, including reading and drawing.",
        *(listing.images, seconds, listing.images / seconds),
    )
    listed = f"with a score above {detection.score_threshold:g}"
    listed += " that reach their class's threshold" * bool(detection.class_thresholds)
    log.info("Detections %s: %d.", listed, listing.rows)
    drawn = opened.describe_threshold() if draw_from is None else f"a score of at least {draw_from:g}"
    log.info("The drawings show the detections with %s.", drawn)
    if at_limit := listing.images_at_limit:
        log.warning(
            "%d of the images, such as %s, reached the limit of %d detections, all of them confident. "
            "If objects are missing, raise detection.max_detections or, for large images, set input.tile.",
            *(len(at_limit), at_limit[0], detection.max_detections),
        )
