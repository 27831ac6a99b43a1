"""From images and videos to drawings and `detections.json`."""

import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.data.images.read_ahead import read_ahead
from frcnn.evaluation.result_files import coco_rows
from frcnn.inference.engine import AnyEngine, decoding_threads
from frcnn.inference.memory import within_memory
from frcnn.inference.opening import Opened
from frcnn.predict.drawing import draw_prediction
from frcnn.predict.media import Media
from frcnn.predict.predictor import DRAW_FROM
from frcnn.predict.stream import Seen, detect_files, detect_stream, naming, threads_for
from frcnn.predict.video import VideoReader
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.outputs import Outputs
from frcnn.utils.progress import Progress

log = logging.getLogger(__name__)
Rows = list[dict[str, Any]]
DETECTIONS = "detections.json"


def predict_media(
    opened: Opened[AnyEngine],
    media: Sequence[Media],
    out: Path,
    outputs: Outputs,
    draw_from: float | None,
    progress: Progress,
) -> tuple[int, dict[Path, Instances]]:
    """Returns how many files could not be read, and each image's result.

    What was found is written even after an interruption.
    """
    config, classes = opened.engine.config, opened.info.classes
    confident = np.nan_to_num(opened.class_thresholds, nan=opened.info.threshold or DRAW_FROM).min()
    full: list[str] = []  # the images in which the limit may have cut confident detections
    results: dict[Path, Instances] = {}
    frames, started = 0, time.perf_counter()

    def draw(seen: Seen | UserError) -> tuple[Instances, Image.Image]:
        if isinstance(seen, UserError):
            raise seen
        kept = opened.kept(seen.result)
        shown = opened.kept(kept, DRAW_FROM) if draw_from is None else kept[kept.scores >= draw_from]
        return seen.result, draw_prediction(seen.pixels, shown, classes)

    def rows_of(result: Instances, fields: dict[str, Any]) -> Rows:
        if not config.input.tile and (result.scores >= confident).sum() == config.detection.max_detections:
            full.append(fields["image_id"])
        return [fields | row for row in coco_rows(opened.kept(result), opened.info.category_ids, classes)]

    images = [file.path for file in media if not file.is_video]
    threads = threads_for(opened.engine, images)
    drawn_images = read_ahead(draw, detect_files(opened.engine, images, threads, progress), threads)

    def in_image(file: Media, scratch: Path) -> Iterator[Rows]:
        results[file.path], drawing = next(drawn_images)()
        drawing.save(scratch, quality=90)
        yield rows_of(results[file.path], {"image_id": file.name, "file_name": str(file.path)})

    def in_video(file: Media, scratch: Path) -> Iterator[Rows]:
        with closing(VideoReader(file.path)) as video, closing(video.writer(scratch)) as writer:
            sources = ((str(file.path), partial(np.asarray, pixels)) for pixels in video.frames())
            seen = detect_stream(opened.engine, sources, progress)
            drawing_threads = decoding_threads(config, opened.engine.runtime, video.pixels)
            for frame, drawn in enumerate(read_ahead(draw, seen, drawing_threads)):
                result, drawing = drawn()
                writer.write(video.times[frame], np.asarray(drawing))
                progress(file.name, frame + 1, max(video.length, frame + 2))
                fields = {"image_id": f"{file.name}#{frame}", "file_name": str(file.path), "frame": frame}
                yield rows_of(result, fields)
            video.require_whole()
            progress(file.name, len(video.times), len(video.times))

    found = failed = 0
    with ExitStack() as stack:
        stack.enter_context(closing(drawn_images))
        listing = stack.enter_context(_kept(outputs, out / DETECTIONS))
        stream = stack.enter_context(listing.open("w"))
        stream.write("[")
        stack.callback(stream.write, "\n]\n")
        for done, file in enumerate(media, start=1):
            try:
                with _kept(outputs, file.drawing) as scratch, within_memory(str(file.path)):
                    for rows in (in_video if file.is_video else in_image)(file, scratch):
                        frames += 1
                        for row in rows:
                            stream.write(f"{',' * (found > 0)}\n{json.dumps(row)}")
                            found += 1
            except UserError as error:
                log.warning("%s", naming(str(file.path), error))
                failed += 1
            progress("Predicting", done, len(media))
    seconds = time.perf_counter() - started
    log.info(
        "Images and frames: %d in %.1f s, or %.1f frames per second with reading and drawing.",
        *(frames, seconds, frames / seconds),
    )
    if full:
        log.warning(
            "%d of the images, such as %s, reached the limit of %d detections with confident ones alone. "
            "If objects are missing, raise detection.max_detections or, for large images, set input.tile.",
            *(len(full), full[0], config.detection.max_detections),
        )
    kept, drawn = f"above {config.detection.score_threshold:g}", f"a score of {DRAW_FROM:g}"
    if config.detection.class_thresholds:
        kept, drawn = "from their class's threshold", f"that or, without one, {drawn}"
    log.info(
        "Files read: %d. Detections %s: %d, drawn from %s. The results are in %s",
        *(len(media) - failed, kept, found, drawn if draw_from is None else f"a score of {draw_from:g}", out),
    )
    return failed, results


@contextmanager
def _kept(outputs: Outputs, file: Path) -> Iterator[Path]:
    """`outputs.writing`, but what was written before bad input or an interruption is kept."""
    with outputs.writing(file) as scratch:
        try:
            yield scratch
            return
        except (UserError, KeyboardInterrupt) as error:
            stop = error
    raise stop
