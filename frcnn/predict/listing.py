"""Writing `detections.json` and `counts.csv`, one image at a time."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frcnn.evaluation.result_files import coco_rows
from frcnn.inference.engine import AnyEngine
from frcnn.inference.opening import Opened
from frcnn.predict.tracking import NO_TRACK
from frcnn.structures.geometry import Size
from frcnn.structures.instances import Instances

DETECTIONS, COUNTS = "detections.json", "counts.csv"


class Listing:
    """Writes the two files. Both are complete after every call, so they can be read while they grow.

    Args:
        detections: The path for detections.json.
        counts: The path for counts.csv.
        opened: The model that makes the detections.
        min_scores: For each class, the lowest score of a detection that is counted.
    """

    def __init__(
        self, detections: Path, counts: Path, opened: Opened[AnyEngine], min_scores: np.ndarray
    ) -> None:
        self._opened, self._min_scores = opened, min_scores
        self._detections, self._counts = _GrowingFile(detections), _GrowingFile(counts)
        self._detections.write("[", ending="\n]\n")
        self._counts.write(_csv_line(["image_id", "counted", *opened.info.classes, "total"]))
        self.images = self.rows = 0
        self.images_at_limit, self.first_at_limit = (
            0,
            "",
        )  # `max_detections` may have cut confident detections

    def add(
        self, image_id: str, size: Size, detections: Instances, track_ids: np.ndarray | None, **fields: Any
    ) -> None:
        """List an image's detections, each with `fields`, and count them unless they are tracked."""
        config, info = self._opened.engine.config, self._opened.info
        confident = (detections.scores >= self._opened.confident_scores.min()).sum()
        if not config.input.tile and confident == config.detection.max_detections:
            self.images_at_limit, self.first_at_limit = (
                self.images_at_limit + 1,
                self.first_at_limit or image_id,
            )
        rows = coco_rows(detections, info.category_ids, info.classes, size)
        if track_ids is None:
            counted = detections.labels[detections.scores >= self._min_scores[detections.labels]]
            counts = np.bincount(counted, minlength=len(info.classes))
            self._counts.write(_count_line(image_id, "objects", counts), keep_ending=True)
        else:
            for row, track in zip(rows, track_ids.tolist(), strict=True):
                row["track_id"] = None if track == NO_TRACK else track
        if rows:
            lines = (json.dumps({"image_id": image_id, **fields, **row}) for row in rows)
            self._detections.write((",\n" if self.rows else "\n") + ",\n".join(lines), ending="\n]\n")
        self.images += 1
        self.rows += len(rows)

    def set_track_counts(self, video_id: str, counts: np.ndarray, is_new_video: bool) -> None:
        """Write a video's number of tracks for each class, in the place of its earlier numbers."""
        self._counts.write("", _count_line(video_id, "tracks", counts), keep_ending=is_new_video)

    def close(self) -> None:
        with self._counts.stream:
            self._detections.stream.close()


class _GrowingFile:
    """A text file whose ending is replaced when more is written, unless `keep_ending` is given."""

    def __init__(self, path: Path) -> None:
        self.stream, self._ending_start = path.open("wb"), 0

    def write(self, text: str, ending: str = "", keep_ending: bool = False) -> None:
        if not keep_ending:
            self.stream.seek(self._ending_start)
        self.stream.write(text.encode(errors="replace"))
        self._ending_start = self.stream.tell()
        self.stream.write(ending.encode(errors="replace"))
        self.stream.truncate()
        self.stream.flush()


def _count_line(image_id: str, counted: str, counts: np.ndarray) -> str:
    return _csv_line([image_id, counted, *counts.tolist(), counts.sum()])


def _csv_line(cells: Sequence[object]) -> str:
    csv.writer(text := io.StringIO()).writerow(cells)
    return text.getvalue()
