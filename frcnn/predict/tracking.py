"""Following objects from frame to frame with trackforge's ByteTrack, and counting the tracks."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torchvision.ops import nms

from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError

NO_TRACK = -1
MEMORY_SECONDS = 1  # a track continues if its object is detected again within this time
MIN_MEMORY = 3  # in frames
SAME_OBJECT_IOU = 0.8  # detections that overlap more are one object, also if their classes differ
MARGIN = 0.3  # each side of a box is moved out by this share, so that a fast object still overlaps its track
CONFIDENT, WEAK = 0.9, 0.3  # scores that lie on either side of ByteTrack's own thresholds


@dataclass
class _Track:
    last_seen: int = 0  # the number of updates until then
    id: int = NO_TRACK  # until the track is confirmed
    votes: Counter[int] = field(default_factory=Counter)  # the number of confident detections of each class

    @property
    def label(self) -> int:
        return self.votes.most_common(1)[0][0]


def require_tracker() -> Any:
    """Return trackforge's ByteTrack class, or raise a `UserError` that says how to install it."""
    try:
        from trackforge import BYTETRACK
    except ImportError as error:
        raise UserError(
            "Tracking needs the package trackforge. Install frcnn's `track` extra, or run: "
            'pip install "trackforge>=0.4,<0.5"'
        ) from error
    return BYTETRACK


class Tracker:
    """Gives the detections of one video their track ids, which count from 1.

    Only a confident detection starts a track, but a weaker one can continue it. A track gets its id at its
    second confident detection, so that a false detection in a single frame is not counted. The objects of
    the first frame get their ids at once.

    Args:
        min_scores: For each class, the lowest score of a confident detection.
        rate: How many frames of each second of the video are given to `update`.

    Attributes:
        counts: For each class, the number of tracks that were most often detected as that class.
    """

    def __init__(self, min_scores: np.ndarray, rate: float) -> None:
        self._min_scores, self._memory = min_scores, max(MIN_MEMORY, round(MEMORY_SECONDS * rate))
        self._byte_track = require_tracker()(track_buffer=self._memory)
        self._tracks: dict[int, _Track] = {}  # those that may still continue, by ByteTrack's own id
        self._updates = 0
        self.counts = np.zeros(len(min_scores), int)

    def update(self, detections: Instances) -> np.ndarray:
        """Return the track id `[D]` of each detection of the next frame, or `NO_TRACK` if it has none."""
        self._updates += 1
        confident = detections.scores >= self._min_scores[detections.labels]
        boxes, order = (
            torch.tensor(each).float() for each in (detections.boxes, detections.scores + confident)
        )
        distinct = nms(boxes, order, SAME_OBJECT_IOU).numpy()
        sizes = (detections.boxes[:, 2:] - detections.boxes[:, :2]).clip(min=1)
        widened = np.hstack([detections.boxes[:, :2] - MARGIN * sizes, (1 + 2 * MARGIN) * sizes]).tolist()
        given = [(widened[index], CONFIDENT if confident[index] else WEAK, 0) for index in distinct]

        ids = np.full(len(detections), NO_TRACK)
        for key, *_, position in self._byte_track.update(given):
            track, index = self._tracks.setdefault(key, _Track()), distinct[position]
            track.last_seen = self._updates
            if confident[index]:
                self._vote(track, int(detections.labels[index]))
            ids[index] = track.id
        oldest = self._updates - self._memory - 1
        self._tracks = {key: track for key, track in self._tracks.items() if track.last_seen >= oldest}
        return ids

    def _vote(self, track: _Track, label: int) -> None:
        """Add a confident detection to a track, and keep `counts` up to date."""
        if track.id != NO_TRACK:
            self.counts[track.label] -= 1
        elif track.votes or self._updates == 1:
            track.id = int(self.counts.sum()) + 1
        track.votes[label] += 1
        if track.id != NO_TRACK:
            self.counts[track.label] += 1
