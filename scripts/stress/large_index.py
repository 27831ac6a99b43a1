"""Measure the time and memory to load a dataset of COCO's size, and a loader worker's memory."""

import io
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from frcnn.config import Config, with_settings
from frcnn.data.dataset import load_for_training
from frcnn.data.loader.batch_sampler import steps_per_epoch, training_batches
from frcnn.data.loader.batches import load_batches
from scripts.stress.common import megabytes, reset_peak

IMAGES, BOXES, SIDE = 118_000, 860_000, 32


def write_dataset(root: Path, share: float) -> None:
    """Write `share` of a COCO-sized dataset. The images are tiny, but every box has a polygon as in COCO."""
    rng, images, boxes = np.random.default_rng(0), int(IMAGES * share), int(BOXES * share)
    Image.new("RGB", (SIDE, SIDE)).save(jpeg := io.BytesIO(), "JPEG")
    (root / "images").mkdir(parents=True)
    for image in range(images):
        (root / f"images/{image:012}.jpg").write_bytes(jpeg.getvalue())
    rest = {"segmentation": [rng.uniform(100, 600, 52).round(2).tolist()], "area": 50.5, "iscrowd": 0}
    document = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg", "height": SIDE, "width": SIDE} for i in range(images)
        ],
        "annotations": [
            {"id": i, "image_id": i % images, "category_id": i % 80, "bbox": bbox, **rest}
            for i, bbox in enumerate(rng.uniform(2, SIDE / 2, (boxes, 4)).round(2).tolist())
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
    }
    (root / "instances_train.json").write_text(json.dumps(document))


def settings(root: Path) -> Config:
    values = {"data.root": root, "data.holdout": 0.001, "input.short_side": 32, "train.batch_size": 64}
    return with_settings(Config(), values)


def load(root: Path) -> str:
    reset_peak()
    before, start = megabytes("VmRSS"), time.perf_counter()
    dataset = load_for_training(settings(root))
    records = [record for split in dataset.splits.values() for record in split.records]
    return (
        f"{len(records):,} images, {sum(len(record.objects.boxes) for record in records):,} boxes: "
        f"{time.perf_counter() - start:.1f} s, {megabytes('VmHWM') - before:.0f} MB at the peak"
    )


def worker_memory(root: Path, epochs: int = 3) -> str:
    config = settings(root)
    records = load_for_training(config).splits["train"].records
    steps, readings = steps_per_epoch(records, config), []
    specs = training_batches(records, config, range(epochs * steps))
    for step, _ in enumerate(load_batches(specs, config.data, torch.device("cpu")), start=1):
        if step == 10 or step % steps == 0:
            (worker,) = multiprocessing.active_children()
            readings.append(round(megabytes("Private_Dirty", f"/proc/{worker.pid}/smaps_rollup")))
    return f"A worker's own memory at the start and after each epoch: {readings} MB"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for share in (0.1, 0.25, 1):
            root = Path(scratch, str(share))
            with ProcessPoolExecutor(1) as writer, ProcessPoolExecutor(1) as reader:  # each with fresh memory
                writer.submit(write_dataset, root, share).result()
                print(reader.submit(load, root).result(), flush=True)
        print(worker_memory(Path(scratch, "0.25")))
