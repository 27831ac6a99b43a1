"""Writing TensorBoard's event file.

PyTorch's `SummaryWriter` is not used, because it writes from a background thread. With it, a killed run loses
its last points, and a full disk prints a traceback that the run cannot handle.
"""

import io
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from frcnn.config import Config, flatten
from frcnn.evaluation.metrics import leading
from frcnn.training.callbacks.events import Event
from frcnn.training.metrics import headline_scores
from frcnn.utils.text import printable


class TensorBoard:
    """A callback that logs losses, scores and pictures to TensorBoard."""

    def __init__(self, folder: Path, first_step: int, config: Config) -> None:
        """Start a new event file. It replaces any points from `first_step` onwards in earlier files."""
        self.records = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("xb"))
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        self._write(step=first_step, summary=_hparams(config))

    def on_step(self, event: Event) -> None:
        if event.should_log:
            self.add(event.step, event.means, {})

    def on_validation(self, event: Event) -> None:
        scalars = {f"val/{key}": value for key, value in headline_scores(event.metrics).items()}
        scalars |= {f"val/{key}": event.threshold[key] for key in ("precision", "recall") if event.threshold}
        for name, row in leading(event.metrics)["per_class"].items():
            if row["ap"] is not None:
                scalars[f"class_ap/{printable(name)}"] = row["ap"]
        if objects := event.metrics["objects"]:
            for number, (name, count) in enumerate(event.funnel.items(), start=1):
                scalars[f"funnel/{number:02}_{name}"] = count / objects
        self.add(event.step, scalars, {f"predictions/{i}": each for i, each in enumerate(event.pictures, 1)})

    def close(self) -> None:
        self.records.close()

    def add(self, step: int, scalars: Mapping[str, float], pictures: Mapping[str, Image.Image]) -> None:
        """Write numbers and pictures, each by its tag."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        for tag, picture in pictures.items():
            picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
            image = Summary.Image(
                height=picture.height,
                width=picture.width,
                colorspace=3,
                encoded_image_string=buffer.getvalue(),
            )
            values.append(Summary.Value(tag=tag, image=image))
        self._write(step=step, summary=Summary(value=values))

    def _write(self, **fields: Any) -> None:
        self.records.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        self.records.flush()


def _hparams(config: Config) -> Summary:
    settings = flatten(config.model_dump(mode="json"))
    return hparams_pb(
        {
            key: each if isinstance(each, int | float) else printable(str(each))
            for key, each in settings.items()
        }
    )
