"""Writing the usual results of `predict`: drawings, `detections.json`, `counts.csv` and `ranking.csv`."""

import filecmp
import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from frcnn.data.images.read_ahead import read_ahead
from frcnn.inference.engine import AnyEngine, decoding_threads
from frcnn.inference.memory import within_memory
from frcnn.inference.opening import Opened
from frcnn.predict.addresses import Address
from frcnn.predict.captions import detection_captions
from frcnn.predict.drawing import draw_at_full_size
from frcnn.predict.frames import DetectedFrame, detect_frames, open_video
from frcnn.predict.interruption import stopping_at_progress
from frcnn.predict.listing import COUNTS, DETECTIONS, Listing
from frcnn.predict.media import Media
from frcnn.predict.ranking import Candidate, rank_images, ranking_csv, to_candidate
from frcnn.predict.stream import DetectedImage, Outcome, detect_files, threads_for
from frcnn.predict.tracking import NO_TRACK, Tracker
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError
from frcnn.utils.ledger import in_old_ledger
from frcnn.utils.outputs import RANKING, Outputs, numbered, shortened
from frcnn.utils.progress import Progress

if TYPE_CHECKING:
    from frcnn.predict.live import Video

log = logging.getLogger(__name__)


class Job(NamedTuple):
    """The model and the choices of one call of `predict`, which documents them."""

    opened: Opened[AnyEngine]
    folder: Path
    outputs: Outputs
    draw_from: float | None
    captions: bool
    stride: int
    track: bool

    @property
    def min_scores(self) -> np.ndarray:
        """For each class, the lowest score of a detection that is drawn, is counted and starts a track."""
        confident = self.opened.confident_scores
        return confident if self.draw_from is None else np.full(len(confident), self.draw_from)


def claim_results(folder: Path, outputs: Outputs, replaces: bool) -> None:
    """Raise a `UserError` if `folder` is not writable, or the call `replaces` a file that must be kept."""
    outputs.claim_folder(folder, [DETECTIONS] if replaces and DETECTIONS not in in_old_ledger(folder) else [])


def write_results(job: Job, media: Sequence[Media], inputs: Sequence[Path], progress: Progress) -> int:
    """Detect objects in `media` and write the results. Return how many files could not be read.

    After an interruption, the lists so far and the unfinished video are kept as partial files.
    """
    started, folder, outputs, file = time.perf_counter(), job.folder, job.outputs, job.folder / DETECTIONS
    drawings = _drawing_paths(media, folder, outputs)
    with (
        outputs.writing(outputs.claim_default(folder / COUNTS), keep_partial=True) as counts,
        outputs.writing(file, keep_partial=True) as detections,
    ):
        with closing(Listing(detections, counts, job.opened, job.min_scores)) as listing:
            candidates, failed = _predict_each(job, drawings, listing, progress)
        # The earlier file is kept if it may hold the results for a file that could not be read this time.
        may_hold_more = failed and file.is_file() and not filecmp.cmp(detections, file, shallow=False)
        if may_hold_more or (DETECTIONS in in_old_ledger(folder) and not outputs.may_write(file)):
            outputs.set_aside(file)
    _report(job, listing, time.perf_counter() - started)

    if len(candidates) > 1:
        ranking = outputs.claim_default(folder / RANKING)
        outputs.write(ranking, ranking_csv(rank_images(candidates, inputs, job.opened, progress)))
        log.info("%s lists the images in the order in which to label them.", ranking.name)
    log.info("The results are in %s", folder)
    return failed


def write_stream_results(job: Job, address: Address, reconnect_seconds: float, progress: Progress) -> None:
    """Detect objects in a camera or a stream, and write the results as they come.

    What a stream showed cannot be seen again, so the files get a number rather than replace earlier ones.
    """
    usual = [job.folder / name for name in (DETECTIONS, COUNTS, f"{shortened(address.stem)}.mp4")]
    paths = next(
        each for each in zip(*map(numbered, usual), strict=False) if not any(map(os.path.lexists, each))
    )
    with closing(open_video(address, reconnect_seconds)) as video, ExitStack() as stack:
        detections, counts, drawing = (
            stack.enter_context(job.outputs.writing_in_place(path)) for path in paths
        )
        log.info("Writing to %s, %s and %s. Press Ctrl-C to stop.", detections, counts.name, drawing.name)
        listing = stack.enter_context(closing(Listing(detections, counts, job.opened, job.min_scores)))
        started = time.perf_counter()
        with stopping_at_progress(progress, job.folder, stopping_is_normal=video.is_live) as progress:
            _predict_video(job, video, address.name, drawing, listing, progress, growing=True)
    _report(job, listing, time.perf_counter() - started)


def _predict_each(
    job: Job, drawings: dict[Media, Path], listing: Listing, progress: Progress
) -> tuple[list[Candidate], int]:
    """Draw and list each file. Return the still images for the ranking, and the number of failed files."""
    engine, images = job.opened.engine, [file.path for file in drawings if not file.is_video]
    threads = threads_for(engine, images)

    def prepare(item: tuple[Path, Outcome]) -> tuple[DetectedImage, Image.Image, Candidate]:
        path, outcome = item
        if isinstance(outcome, UserError):
            raise outcome
        kept = outcome._replace(detections=job.opened.apply_class_thresholds(outcome.detections))
        return kept, _draw(job, *kept), to_candidate(path, outcome, job.opened.threshold)

    candidates, failed = [], 0
    outcomes = zip(images, detect_files(engine, images, threads, progress), strict=True)
    with closing(read_ahead(prepare, outcomes, threads)) as prepared:
        for done, (file, target) in enumerate(drawings.items(), start=1):
            name = file.name.as_posix()
            try:
                with job.outputs.writing(target, file.is_video) as scratch, within_memory(str(file.path)):
                    if file.is_video:
                        with closing(open_video(file.path)) as video:
                            _predict_video(job, video, name, scratch, listing, progress)
                    else:
                        (pixels, detections), drawing, candidate = next(prepared)()
                        drawing.save(scratch, quality=90)
                        listing.add(name, pixels.shape[:2], detections, None, file_name=str(file.path))
                        candidates.append(candidate)
                        del pixels, drawing  # or two huge images would be in memory at once
            except UserError as error:
                log.warning("%s", error)
                failed += 1
            progress("Predicting", done, len(drawings))
    return candidates, failed


def _predict_video(
    job: Job,
    video: "Video",
    name: str,
    target: Path,
    listing: Listing,
    progress: Progress,
    growing: bool = False,
) -> None:
    """Write the drawn video to `target`, and list the detections of each frame under the id `name`."""
    from frcnn.predict.live import LiveVideo
    from frcnn.predict.video_writer import VideoWriter  # PyAV is imported only when it is needed

    def draw(found: DetectedFrame) -> tuple[DetectedFrame, Image.Image]:
        return found, _draw(job, found.frame.pixels, found.detections, found.track_ids)

    engine, rate = job.opened.engine, video.rate / job.stride
    tracker = Tracker(job.min_scores, rate) if job.track else None
    threads = 0 if video.is_live else decoding_threads(engine.config, engine.runtime, video.frame_pixels)
    frames, done = detect_frames(job.opened, video, job.stride, tracker, progress), 0
    with closing(VideoWriter(target, rate, video.pixel_aspect, video.name, growing)) as writer:
        for get_drawn in read_ahead(draw, frames, threads):
            ((number, seconds, pixels), detections, track_ids, track_counts), drawing = get_drawn()
            writer.write(seconds, np.asarray(drawing))
            fields: dict[str, Any] = {"file_name": video.name, "frame": number}
            if isinstance(video, LiveVideo):
                fields["time"] = round(video.started + seconds, 3)
            listing.add(f"{name}#{number}", pixels.shape[:2], detections, track_ids, **fields)
            if track_counts is not None:
                listing.set_track_counts(name, track_counts, is_new_video=not done)
            done = number + 1
            progress(name, done, video.length if video.length > done else 0)  # 0 means unknown
    progress(name, done, done)
    video.require_whole()


def _draw(
    job: Job, pixels: np.ndarray, detections: Instances, track_ids: np.ndarray | None = None
) -> Image.Image:
    """Draw the confident detections. By default, weaker ones on a track are drawn too, to avoid flicker."""
    shown = detections.scores >= job.min_scores[detections.labels]
    if track_ids is not None:
        shown |= (track_ids != NO_TRACK) & (job.draw_from is None)
        track_ids = track_ids[shown]
    captions = detection_captions(detections[shown], job.opened.info.classes, track_ids)
    return draw_at_full_size(pixels, detections[shown], captions if job.captions else None)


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


def _report(job: Job, listing: Listing, seconds: float) -> None:
    detection = job.opened.engine.config.detection
    log.info(
        "Images and frames: %d in %.1f s. That is %.1f frames per second, including reading and drawing.",
        *(listing.images, seconds, listing.images / seconds),
    )
    listed = f"with a score above {detection.score_threshold:g}"
    listed += " that reach their class's threshold" * bool(detection.class_thresholds)
    log.info("Detections %s: %d.", listed, listing.rows)
    drawn = (
        job.opened.describe_threshold() if job.draw_from is None else f"a score of at least {job.draw_from:g}"
    )
    log.info("The drawings and %s show the detections with %s.", COUNTS, drawn)
    if listing.images_at_limit:
        log.warning(
            "%d of the images, such as %s, reached the limit of %d detections, all of them confident. "
            "If objects are missing, raise detection.max_detections or, for large images, set input.tile.",
            *(listing.images_at_limit, listing.first_at_limit, detection.max_detections),
        )
