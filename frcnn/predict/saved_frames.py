"""Saving the frames of videos as images, so that `predict --format` can pre-label them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from frcnn.predict.addresses import Address
from frcnn.predict.frames import open_video
from frcnn.predict.interruption import stopping_at_progress
from frcnn.predict.media import Media
from frcnn.utils.errors import RunStopped, UserError
from frcnn.utils.outputs import shortened
from frcnn.utils.progress import Progress

if TYPE_CHECKING:
    from frcnn.predict.live import Video

log = logging.getLogger(__name__)


def with_saved_frames(
    sources: Sequence[Media | Address],
    scratch: Path,
    stride: int,
    reconnect_seconds: float,
    progress: Progress,
) -> tuple[list[Media], int]:
    """Return the images among `sources` and the frames of the others, and how many sources failed.

    Every `stride`-th frame is saved below the folder `scratch`. The frames before a failure are kept. A live
    source is recorded until Ctrl-C or SIGTERM.
    """
    images, failed = [], 0
    for index, source in enumerate(sources):
        where: Path | Address
        if isinstance(source, Address):
            where, name = source, Path(f"{source.stem}-{datetime.now():%Y%m%d-%H%M%S}.mp4")
        elif source.is_video:
            where, name = source.path, source.name
        else:
            images.append(source)
            continue
        try:
            with (
                closing(open_video(where, reconnect_seconds)) as video,
                stopping_at_progress(progress, scratch.parent, stopping_is_normal=video.is_live) as stoppable,
            ):
                if video.is_live:
                    log.info("Saving frames from %s. Press Ctrl-C to stop and pre-label them.", video.name)
                for frame in _save_frames(video, name, scratch / str(index), stride, stoppable):
                    images.append(frame)
        except RunStopped:
            raise
        except UserError as error:
            log.warning("%s", error)
            failed += 1
    return images, failed


def _save_frames(
    video: "Video", name: Path, folder: Path, stride: int, progress: Progress
) -> Iterator[Media]:
    """Yield each frame once it is saved in `folder`. Frame 12 of clip.mp4 is called clip_000012.jpg."""
    folder.mkdir()
    done = 0
    for number, _, pixels in video.frames(stride, progress):
        path, done = folder / f"{shortened(name.stem)}_{number:06}.jpg", number + 1
        Image.fromarray(pixels).save(path, quality=95, subsampling=0)
        yield Media(path, name.with_name(path.name), is_video=False)
        progress(video.name, done, video.length if video.length > done else 0)  # 0 means unknown
    progress(video.name, done, done)
    video.require_whole()
