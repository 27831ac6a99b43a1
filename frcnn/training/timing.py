"""Measuring the speed and memory of a config on this machine, with real images and an untrained model."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np
import psutil
import torch

from frcnn.autoconfig.limits import most_objects
from frcnn.autoconfig.planning import Timing
from frcnn.config import Config, with_settings
from frcnn.config.input import Input
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.batch_sampler import images_per_epoch, training_batches, training_canvas
from frcnn.data.loader.batches import loader_workers, make_batch
from frcnn.data.loader.tiles import centred_in, tiles
from frcnn.data.loader.transforms import inference_samples
from frcnn.data.records import Dataset, Record
from frcnn.data.sample_records import Pixels
from frcnn.inference.engine import Engine
from frcnn.models.build import build_detector
from frcnn.models.parts import Parts
from frcnn.structures.batch import Batch
from frcnn.training.shapes import BatchShape
from frcnn.training.trainer import Trainer, split_batch
from frcnn.training.validation import validate_images
from frcnn.utils.errors import UserError, first_line
from frcnn.utils.memory import available_gpu_memory, is_out_of_memory, release_memory
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import Runtime

log = logging.getLogger(__name__)
TASK = "Timing this machine"
BATCHES_SEEN = 15  # of these first batches, the one with the median area is timed
# A call is repeated until the repeats take ENOUGH_SECONDS, and the last takes SETTLED times the one before.
ENOUGH_SECONDS, MAX_CALLS, SETTLED = 0.5, 6, 0.85
SCORING_FACTOR, SCORING_SECONDS = 1.1, 2.0  # allow for computing the metrics and writing pictures and files
# These filters depend on learnt scores, so the untrained model is timed without them. With them, a trained
# model needs about FILTERED_SHARE of that time.
SCORE_FILTERS, FILTERED_SHARE = ("proposal.min_objectness", "roi_head.cascade_min_score"), 0.6
ASSUMED_IMAGE_SECONDS = 0.05  # the time for one image on a GPU that could not be timed
MEMORY_MARGIN = 0.1  # the share of a GPU's memory that is left for fragmentation and cuDNN's workspaces
NCCL_BYTES = 1 << 29  # an allowance for the buffers through which GPUs exchange gradients


def measure(
    config: Config, dataset: Dataset, runtime: Runtime, parts: Parts, processes: int, progress: Progress
) -> Timing:
    """Return the time and memory that one of `processes` processes needs for its share of the work.

    If the measurement fails on a GPU, the result is a guess whose `memory` is 0.
    """
    share = config.train.batch_size // processes
    plain = with_settings(config, {"train.batch_size": share, "train.compile": False})
    val_images = images_per_epoch(dataset.splits["val"].records, config.input) / processes
    progress(TASK, 0, 1, f"{config.model.backbone} at {config.input.usual_side:.0f} px")
    try:
        return _measure(plain, dataset, runtime, parts, processes, val_images)
    except Exception as error:
        if runtime.device.type == "cpu" or isinstance(error, UserError):
            raise
        log.warning("The GPU could not be timed, so its speed is a guess: %s", first_line(error))
        fits = 0 if is_out_of_memory(error) else config.train.accumulate
        return Timing(ASSUMED_IMAGE_SECONDS * share, ASSUMED_IMAGE_SECONDS * val_images, 0, fits)
    finally:
        release_memory(runtime.device)
        progress(TASK, 1, 1)


def _measure(
    config: Config, dataset: Dataset, runtime: Runtime, parts: Parts, processes: int, val_images: float
) -> Timing:
    device, records, val = runtime.device, dataset.splits["train"].records, dataset.splits["val"].records
    unfiltered = with_settings(config, dict.fromkeys(SCORE_FILTERS, 0))
    model = build_detector(unfiltered, len(dataset.classes), load_pretrained=False, parts=parts)
    trainer, resident = Trainer(model, config, runtime, total_steps=1000), [0]
    trainer.warns_of_splits = False
    # When the forward pass ends, all that the backward pass needs is in memory.
    model.register_forward_hook(lambda *_: resident.append(psutil.Process().memory_info().rss))

    specs = sorted(training_batches(records, config, range(BATCHES_SEEN)), key=lambda s: math.prod(s.canvas))
    spec, since = specs[len(specs) // 2], time.perf_counter()
    batch = make_batch(spec, config.data.difficult == "train").to(device)
    loading = (time.perf_counter() - since) / max(1, loader_workers(config.data, device))
    if device.type == "cuda":
        trainer.step(split_batch(batch, config.train.accumulate))  # creates the optimiser's state
        gpu_memory = fit_into_memory(trainer, largest_shape(records, config).pad(batch), processes)
    step = _seconds(lambda: trainer.step(split_batch(batch, config.train.accumulate)), device)
    step *= sum(math.prod(each.canvas) for each in specs) / len(specs) / math.prod(spec.canvas)
    memory = gpu_memory if device.type == "cuda" else max(resident)

    since = time.perf_counter()
    image = _usual_image(val, config.input)
    decoding = (time.perf_counter() - since) * len(val) / images_per_epoch(val, config.input)
    engine = Engine(model, with_settings(config, {"data.workers": 0}), runtime.in_fp32())
    detection = _seconds(lambda: validate_images(engine, [image]), device)
    detection *= FILTERED_SHARE if any(attrgetter(*SCORE_FILTERS)(config)) else 1
    scoring = SCORING_SECONDS + SCORING_FACTOR * (detection + decoding) * val_images
    return Timing(max(step, loading), scoring, memory, config.train.accumulate * trainer.splits)


def _usual_image(records: Sequence[Record], config: Input) -> Record:
    """Return a decoded image that has about the mean number of objects, or the first tile of that image."""
    counts = np.array([len(record.objects.boxes) for record in records])
    record = records[np.abs(counts - counts.mean()).argmin()]
    (_, _, width, height), _ = tiles(record.height, record.width, config)[0]
    inside = centred_in(record.objects.boxes, (0, 0, width, height))
    objects = record.objects[inside]
    source = Pixels(record_pixels(record)[:height, :width])
    return replace(record, height=height, width=width, objects=objects, source=source)


def largest_shape(records: Sequence[Record], config: Config) -> BatchShape:
    """Return the largest canvas and the most objects that a training batch can have."""
    distinct = {(record.height, record.width): record for record in records}.values()
    factor = max(config.augment.multi_scale)
    sizes = factor * np.array([sample.size for sample in inference_samples(distinct, config.input)])
    if config.augment.quarter_turns:
        sizes = np.vstack([sizes, sizes[:, ::-1]])
    height, width = np.ceil(sizes.max(0)).astype(int).tolist()
    objects = most_objects(records, config.input) * (2 if config.augment.mosaic else 1)
    return BatchShape(*training_canvas((height, width), config.input, factor), objects, 0)


def fit_into_memory(trainer: Trainer, batch: Batch, processes: int) -> int:
    """Take a step on a CUDA GPU with some memory held back, and return the bytes that training will need.

    The trainer splits `batch` until it fits. The trainer must have taken a step already, so that the
    optimiser's state and the moving average are in memory. The memory held back is a margin, plus what a
    training in several processes adds: a second copy of the gradients, and NCCL's buffers.
    """
    device = trainer.runtime.device
    margin = int(MEMORY_MARGIN * available_gpu_memory(device))
    exchange = sum(each.nbytes for each in trainer.parameters) + NCCL_BYTES if processes > 1 else 0
    release_memory(device)
    held_back = torch.empty(margin + exchange, dtype=torch.uint8, device=device)
    trainer.step(split_batch(batch, trainer.config.train.accumulate))
    del held_back
    return max(0, torch.cuda.max_memory_allocated(device) - margin)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the shortest time of a few calls. The first calls are slow, as they choose kernels."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < MAX_CALLS and not _has_settled(times)):
        since = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - since)
    return min(times)


def _has_settled(times: Sequence[float]) -> bool:
    return sum(times[1:]) >= ENOUGH_SECONDS and times[-1] > SETTLED * times[-2]
