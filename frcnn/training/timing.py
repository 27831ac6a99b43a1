"""Timing a config on this machine, with real images and an untrained model."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import psutil
import torch
import torch.nn.functional as F

from frcnn.autoconfig.anchors_and_limits import most_objects
from frcnn.autoconfig.planning import Timing
from frcnn.config import Config, override_config
from frcnn.config.input import Input
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.batch_sampler import images_per_epoch, training_batches
from frcnn.data.loader.batches import loader_workers, make_batch
from frcnn.data.loader.tiles import centred_in, tiles
from frcnn.data.loader.transforms import inference_samples
from frcnn.data.records import Dataset, Record
from frcnn.data.sample_records import Pixels
from frcnn.explain.funnel import follow_objects
from frcnn.inference.engine import Engine
from frcnn.models.build import build_detector
from frcnn.models.parts import Parts
from frcnn.structures.batch import Batch
from frcnn.training.memory import is_out_of_memory, release_memory, split_batch
from frcnn.training.trainer import Trainer
from frcnn.utils.errors import UserError
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import Runtime

log = logging.getLogger(__name__)
TASK = "Timing this machine"
BATCHES_SEEN = 15  # for the usual canvas
ENOUGH_SECONDS, MAX_CALLS, SETTLED = 0.5, 6, 0.85
SCORING_FACTOR, SCORING_SECONDS = 1.1, 2.0  # for the metrics, the pictures and the files
ASSUMED_IMAGE_SECONDS = 0.05  # on a GPU that could not be timed


def measure(
    config: Config, dataset: Dataset, runtime: Runtime, parts: Parts, processes: int, progress: Progress
) -> Timing:
    """One process times its own share of the work. On a GPU, a failure here does not end the run."""
    share = config.train.batch_size // processes
    plain = [f"train.batch_size={share}", "train.compile=false", "train.cuda_graphs=false"]
    val_images = images_per_epoch(dataset.splits["val"].records, config.input) / processes
    progress(TASK, 0, 1, f"{config.model.backbone} at {config.input.usual_side:.0f} px")
    try:
        return _measure(override_config(config, plain, stated=False), dataset, runtime, parts, val_images)
    except Exception as error:
        if runtime.device.type == "cpu" or isinstance(error, UserError):
            raise
        log.warning("The GPU could not be timed, so its speed is a guess (%.200s).", error)
        fits = 0 if is_out_of_memory(error) else config.train.accumulate
        return Timing(ASSUMED_IMAGE_SECONDS * share, ASSUMED_IMAGE_SECONDS * val_images, 0, fits)
    finally:
        release_memory(runtime.device)
        progress(TASK, 1, 1)


def _measure(config: Config, dataset: Dataset, runtime: Runtime, parts: Parts, val_images: float) -> Timing:
    device, records, val = runtime.device, dataset.splits["train"].records, dataset.splits["val"].records
    model = build_detector(config, len(dataset.classes), load_pretrained=False, parts=parts)
    trainer, resident = Trainer(model, config, runtime, total_steps=1000), [0]
    # When the forward pass ends, all that the backward pass needs is in memory.
    model.register_forward_hook(lambda *_: resident.append(psutil.Process().memory_info().rss))

    specs = sorted(training_batches(records, config, range(BATCHES_SEEN)), key=lambda s: math.prod(s.canvas))
    spec, since = specs[len(specs) // 2], time.perf_counter()
    batch = make_batch(spec, config.data.difficult == "train").to(device)
    loading = (time.perf_counter() - since) / max(1, loader_workers(config.data, device))
    if device.type == "cuda":
        trainer.step(split_batch(largest_batch(batch, records, config), config.train.accumulate))
    step = _seconds(lambda: trainer.step(split_batch(batch, config.train.accumulate)), device)
    step *= sum(math.prod(each.canvas) for each in specs) / len(specs) / math.prod(spec.canvas)
    memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else max(resident)

    since = time.perf_counter()
    image = _usual_image(val, config.input)
    decoding = (time.perf_counter() - since) * len(val) / images_per_epoch(val, config.input)
    engine = Engine(model, override_config(config, ["data.workers=0"]), runtime.in_fp32())
    detection = _seconds(lambda: follow_objects(engine, [image]), device)
    scoring = SCORING_SECONDS + SCORING_FACTOR * (detection + decoding) * val_images
    return Timing(max(step, loading), scoring, memory, config.train.accumulate * trainer.splits)


def _usual_image(records: Sequence[Record], config: Input) -> Record:
    """An image with about the mean number of objects, or its first tile, in memory."""
    counts = np.array([len(record.objects.boxes) for record in records])
    record = records[np.abs(counts - counts.mean()).argmin()]
    (_, _, width, height), _ = tiles(record.height, record.width, config)[0]
    inside = centred_in(record.objects.boxes, (0, 0, width, height))
    objects = record.objects._make([*(column[inside] for column in record.objects[:6]), *record.objects[6:]])
    source = Pixels(record_pixels(record)[:height, :width])
    return replace(record, height=height, width=width, objects=objects, source=source)


def largest_batch(batch: Batch, records: Sequence[Record], config: Config) -> Batch:
    """`batch`, padded to the largest canvas and the most objects. Only shapes decide what a step needs."""
    distinct = {(record.height, record.width): record for record in records}.values()
    sizes = [sample.size for sample in inference_samples(distinct, config.input)]
    factor, multiple = max(config.augment.multi_scale), config.input.pad_multiple
    height, width = (
        multiple * math.ceil(factor * max(sides) / multiple) for sides in zip(*sizes, strict=True)
    )
    _, own_height, own_width, _ = batch.images.shape
    images = F.pad(batch.images, (0, 0, 0, max(0, width - own_width), 0, max(0, height - own_height)))
    most = most_objects(records, config.input) * (2 if config.augment.mosaic else 1)
    return batch._replace(images=images, gt=batch.gt.padded_to(most))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The fastest of a few calls. The first ones choose kernels, and touch new memory."""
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
