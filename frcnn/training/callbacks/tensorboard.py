"""TensorBoard's event file, written in the calling thread.

`SummaryWriter` writes from a thread of its own, where a kill loses points and a full disk is a traceback.
"""

import io
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from frcnn.training.callbacks.events import Event
from frcnn.training.metrics import headline_scores


class TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard drops what earlier files hold from `first_step` on, so a resumed curve is unbroken."""
        self.records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("xb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))

    def on_step(self, event: Event) -> None:
        if event.should_log:
            self._add(event.step, event.means)

    def on_validation(self, event: Event) -> None:
        scalars = {f"val/{key}": value for key, value in headline_scores(event.metrics).items()}
        if objects := event.metrics["objects"]:
            for number, (name, count) in enumerate(event.funnel.items(), start=1):
                scalars[f"funnel/{number:02}_{name}"] = count / objects
        self._add(event.step, scalars, event.pictures)

    def close(self) -> None:
        self.records.close()

    def _add(self, step: int, scalars: Mapping[str, float], pictures: Sequence[Image.Image] = ()) -> None:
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

    def _write(self, **fields: Any) -> None:
        self.records.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self.records.flush()
