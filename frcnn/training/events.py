"""TensorBoard's event file, written in the calling thread.

`SummaryWriter` writes from a thread of its own, where a kill loses points and a full disk is a traceback.
"""

import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class EventFile:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard drops what earlier files hold from `first_step` on, so a resumed curve is unbroken."""
        self.records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("xb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, step: int, scalars: Mapping[str, float], pictures: Sequence[Image.Image] = ()) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        for number, picture in enumerate(pictures, start=1):
            picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
            image = Summary.Image(
                height=picture.height,
                width=picture.width,
                colorspace=3,
                encoded_image_string=buffer.getvalue(),
            )
            values.append(Summary.Value(tag=f"predictions/{number}", image=image))
        self._write(step=step, summary=Summary(value=values))

    def close(self) -> None:
        self.records.close()

    def _write(self, **fields: Any) -> None:
        self.records.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.records.flush()
