"""From images and videos to drawings and `detections.json`."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from frcnn.atomic import write_atomically
from frcnn.data.pictures import as_pixels
from frcnn.errors import UserError
from frcnn.evaluation.result_files import coco_rows
from frcnn.inference.predictor import Predictor
from frcnn.inference.video import VideoReader, VideoWriter
from frcnn.progress import Progress
from frcnn.reports.drawing import draw_detections
from frcnn.reports.media import DETECTIONS, Media, note_written

log = logging.getLogger(__name__)
Rows = list[dict[str, Any]]
MIN_SIDE, MAX_SIDE = 800, 4096  # of a drawing's longer side


def predict_media(
    predictor: Predictor, media: Sequence[Media], out: Path, draw_from: float, progress: Progress
) -> int:
    """Returns how many files could not be read. What was found is written even after an interruption."""
    config = predictor.config
    full: list[str] = []  # the images that reached the limit

    def look(pixels: np.ndarray, fields: dict[str, Any]) -> tuple[Image.Image, Rows]:
        result = predictor.detect(pixels, progress)
        if not config.input.tile and len(result.scores) == config.detection.max_detections:
            full.append(fields["image_id"])
        side = min(max(*pixels.shape[:2], MIN_SIDE), MAX_SIDE)
        drawing = draw_detections(pixels, result.subset(result.scores >= draw_from), predictor.classes, side)
        return drawing, [
            fields | row | {"category_name": predictor.classes[label]}
            for row, label in zip(coco_rows(result, predictor.category_ids), result.labels, strict=True)
        ]

    def in_image(file: Media) -> Iterator[Rows]:
        drawing, rows = look(
            as_pixels(file.path, config.input), {"image_id": file.name, "file_name": str(file.path)}
        )
        file.drawing.parent.mkdir(parents=True, exist_ok=True)
        drawing.save(file.drawing, quality=90)
        yield rows

    def in_video(file: Media) -> Iterator[Rows]:
        with (
            closing(VideoReader(file.path)) as video,
            closing(VideoWriter(file.drawing, video.rate)) as drawn,
        ):
            file.drawing.parent.mkdir(parents=True, exist_ok=True)
            for frame, pixels in enumerate(video):
                fields = {"image_id": f"{file.name}#{frame}", "file_name": str(file.path), "frame": frame}
                drawing, rows = look(pixels, fields)
                drawn.write(np.asarray(drawing))
                progress(file.name, frame + 1, video.length)
                yield rows

    out.mkdir(parents=True, exist_ok=True)
    found: list[str] = []
    failed = 0
    try:
        for done, file in enumerate(media, start=1):
            try:
                for rows in in_video(file) if file.is_video else in_image(file):
                    found += map(json.dumps, rows)
            except UserError as error:
                log.warning("%s", error)
                failed += 1
            finally:
                note_written(out, file.drawing)
            progress("Predicting", done, len(media))
    finally:
        write_atomically(out / DETECTIONS, "[\n" + ",\n".join(found) + "\n]\n")
        note_written(out, out / DETECTIONS)
    if full:
        log.warning(
            "%d of the images, such as %s, reached the limit of %d detections. If objects are missing, raise "
            "detection.max_detections or, for large images, set input.tile.",
            *(len(full), full[0], config.detection.max_detections),
        )
    log.info(
        "Files read: %d. Detections above %g: %d, drawn from a score of %g. The results are in %s",
        *(len(media) - failed, config.detection.score_threshold, len(found), draw_from, out),
    )
    return failed
