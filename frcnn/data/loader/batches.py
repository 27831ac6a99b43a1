"""Turning batch specs into padded tensors, in worker processes."""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from frcnn.config.data import DataSection
from frcnn.config.fields import Task
from frcnn.data.loader.batch_sampler import BatchSpec, Draw
from frcnn.data.loader.targets import sample_targets
from frcnn.data.loader.transforms import read_sample_pixels, sample_pixels, turned_pixels
from frcnn.data.records import Record
from frcnn.data.sample_records import SampleSource, transformed
from frcnn.data.samples import Sample, Transform
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances
from frcnn.utils.errors import UserError

MOST_WORKERS = 8


def load_batches(
    specs: Iterable[BatchSpec],
    config: DataSection,
    device: torch.device,
    transform: Transform | None = None,
    num_classes: int = 0,
) -> Generator[Batch, None, None]:
    """Yield one training batch on `device` for each spec, in order.

    Each spec carries its own records, so the workers hold no copy of the dataset. `transform` is a caller's
    own augmentation, and the labels that it returns are checked against `num_classes`.
    """
    specs = iter(specs)
    if (first := next(specs, None)) is None:
        return
    source = first.samples[0].record.source
    own = source.samples if isinstance(source, SampleSource) else None
    workers = loader_workers(config, device)
    if config.workers is None and (own is not None or transform) and _start_method() != "fork":
        workers = 0  # a notebook's own functions and classes cannot be sent to a new process
    loader = DataLoader(
        _BatchDataset(config.difficult == "train", own, transform, num_classes),
        sampler=map(_without_unused_shapes, chain([first], specs)),
        batch_size=None,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # leaves the global generator alone
    )
    # The workers stop when their iterator is freed. They ignore the SIGTERM that would end them at exit.
    batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch.to(device)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # the frames would keep the iterator alive
        raise
    finally:
        del batches


def make_batch(
    spec: BatchSpec,
    with_difficult: bool,
    read: Callable[[Record], np.ndarray] | None = None,
    device: torch.device | None = None,
) -> Batch:
    """Return the padded batch that `spec` describes.

    Args:
        spec: The samples, the size to pad them to, and the task whose targets the batch holds.
        with_difficult: Whether VOC's difficult objects are targets. Otherwise they are ignored regions.
        read: A function that returns a record's whole image. By default the images are read here.
        device: Where inference images are resized. The default is the CPU.
    """
    dtype = torch.float32 if spec.samples[0].exact else torch.uint8
    images = torch.zeros(len(spec.samples), *spec.canvas, 3, dtype=dtype, device=device)
    for image, sample in zip(images, spec.samples, strict=True):
        rows, columns = sample.extent
        is_turned = sample.turns or sample.degrees
        mosaic = image.new_zeros(*sample.extent[:: (-1) ** sample.turns], 3) if is_turned else image
        for piece in sample.pieces:
            (top, left), (height, width) = piece.corner, piece.size
            pixels = sample_pixels(piece, read(piece.record), device) if read else read_sample_pixels(piece)
            mosaic[top : top + height, left : left + width] = pixels
        if is_turned:
            image[:rows, :columns] = turned_pixels(sample, mosaic)
    objects = [sample_targets(sample, with_difficult, spec.task) for sample in spec.samples]
    return Batch(
        images,
        sizes=torch.tensor([sample.extent for sample in spec.samples]),
        seeds=torch.tensor([sample.seed for sample in spec.samples]),
        gt=PaddedInstances.stack(objects),
    )


@dataclass
class _BatchDataset(Dataset[Batch | UserError]):
    """The dataset that PyTorch's `DataLoader` sees. Its indices are specs, and its items are batches."""

    with_difficult: bool
    samples: Sequence[Sample] | None  # a caller's own samples, which the records refer to
    transform: Transform | None
    num_classes: int

    def __getitem__(self, spec: BatchSpec) -> Batch | UserError:
        try:
            if spec.draws and (self.transform or self.samples is not None):
                redrawn = BatchSpec.of([self._redrawn(draw, spec.task) for draw in spec.draws], spec.task)
                height, width = map(max, spec.canvas, redrawn.canvas)
                return make_batch(redrawn._replace(canvas=(height, width)), self.with_difficult)
            return make_batch(spec, self.with_difficult)
        except UserError as error:
            return error  # if a worker raised it, PyTorch would add a traceback to the message

    def _redrawn(self, draw: Draw, task: Task) -> Draw:
        """Return the draw after running the caller's dataset and transform, which may change its boxes."""
        records = []
        for piece, record in enumerate(draw.records):
            seeds = [*draw.seeds, piece]
            if isinstance(record.source, SampleSource) and self.samples is not None:
                record = replace(record.source, samples=self.samples).record([*seeds, 1])
            if self.transform:
                settings = self.with_difficult, self.num_classes, draw.config, task
                record = transformed(record, self.transform, [*seeds, 2], *settings)
            records.append(record)
        return draw._replace(records=records)


def _without_unused_shapes(spec: BatchSpec) -> BatchSpec:
    """Return the spec without the drawn shapes that its targets do not need, which are slow to pickle."""
    return spec._replace(
        samples=[sample.for_task(spec.task) for sample in spec.samples],
        draws=[
            draw._replace(
                records=[each.for_task(spec.task, draw.augment.rotation > 0) for each in draw.records]
            )
            for draw in spec.draws
        ],
    )


def _start_method() -> str:
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def loader_workers(config: DataSection, device: torch.device) -> int:
    """Return `data.workers`, or a number that suits the device and this process's share of the CPU cores."""
    if config.workers is not None:
        return config.workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(MOST_WORKERS, max(1, share - 1)) if device.type == "cuda" else 1


def _start_worker(worker: int) -> None:
    # A terminal or a scheduler signals the whole process group. The parent still needs this step's images.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    cv2.setNumThreads(0)
    gc.freeze()  # garbage collection would write to every object inherited from the parent, which copies it
