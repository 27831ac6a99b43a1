"""Turning specs into padded tensors, in worker processes."""

import gc
import os
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from frcnn.config.data import Data
from frcnn.data.batch_sampler import BatchSpec
from frcnn.data.images import record_pixels
from frcnn.data.records import Record
from frcnn.data.transforms import sample_boxes, sample_pixels
from frcnn.errors import UserError
from frcnn.tensors import Batch, GroundTruth


def load_batches(
    specs: Iterable[BatchSpec], config: Data, device: torch.device, most_workers: int = 8
) -> Generator[Batch, None, None]:
    """One batch on `device` for each spec, in order. Workers hold no index: a spec brings its records."""
    loader = DataLoader(
        _Loader(config.difficult == "train"),
        sampler=specs,
        batch_size=None,
        num_workers=_workers(config, device, most_workers),
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # leaves the global generator alone
    )
    batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, UserError):
                raise batch
            yield batch.to(device)
    finally:
        # Left to the exit handlers, the workers would be sent the SIGTERM that they ignore, and waited for.
        if isinstance(batches, _MultiProcessingDataLoaderIter):
            batches._shutdown_workers()
            for worker in batches._workers:
                worker.kill()


def make_batch(
    spec: BatchSpec, with_difficult: bool, read: Callable[[Record], np.ndarray] = record_pixels
) -> Batch:
    dtype = torch.float32 if spec.samples[0].exact else torch.uint8
    images = torch.zeros(len(spec.samples), *spec.canvas, 3, dtype=dtype)
    for image, sample in zip(images, spec.samples, strict=True):
        for piece in sample.pieces:
            (top, left), (height, width) = piece.corner, piece.size
            image[top : top + height, left : left + width] = sample_pixels(piece, read(piece.record))
    boxes, labels, ignored = zip(
        *(sample_boxes(sample, with_difficult) for sample in spec.samples), strict=True
    )
    valid = [np.ones(len(image_labels), bool) for image_labels in labels]
    return Batch(
        images,
        sizes=torch.tensor([sample.extent for sample in spec.samples]),
        seeds=torch.tensor([sample.seed for sample in spec.samples]),
        gt=GroundTruth(_pad(boxes, 1), _pad(labels, 1), _pad(valid, 1), _pad(ignored, 0)),
    )


def _pad(arrays: Sequence[np.ndarray], at_least: int) -> Tensor:
    length = max(at_least, *map(len, arrays))
    padded = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded)


@dataclass
class _Loader(Dataset[Batch | UserError]):
    with_difficult: bool
    last: tuple[str | None, np.ndarray] | None = None  # an image's tiles follow each other

    def __getitem__(self, spec: BatchSpec) -> Batch | UserError:
        try:
            return make_batch(spec, self.with_difficult, self._read)
        except UserError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback

    def _read(self, record: Record) -> np.ndarray:
        if self.last is None or self.last[0] != record.path:
            self.last = None  # frees it before the next is decoded
            self.last = record.path, record_pixels(record)
        return self.last[1]


def _workers(config: Data, device: torch.device, most: int) -> int:
    if config.workers is not None:
        return config.workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(most, max(1, share - 1)) if device.type == "cuda" else 1


def _start_worker(worker: int) -> None:
    # A terminal or a scheduler signals the whole process group. The parent still needs this step's images.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    cv2.setNumThreads(0)
    gc.freeze()  # a collection would write to, and so copy, every object inherited from the parent
