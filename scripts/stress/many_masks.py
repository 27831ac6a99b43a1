"""Measure the peak memory of training on 500 objects in a 2,000 px image, for each task."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from frcnn.config import load_config
from frcnn.data.dataset import load_annotations
from frcnn.data.loader.batch_sampler import training_batches
from frcnn.data.loader.batches import make_batch
from frcnn.models.build import build_detector
from frcnn.structures.masks import mask_from_pixels, to_rle
from scripts.stress.common import SMALL, megabytes, reset_peak

OBJECTS, SIDE, DIAMETER = 500, 2000, 60


def write_dataset(root: Path) -> None:
    """Write one image of discs, with a run-length encoding of the whole image for each."""
    disc = np.hypot(*np.indices((DIAMETER, DIAMETER)) - (DIAMETER - 1) / 2) < DIAMETER / 2
    pixels, rows = np.zeros((SIDE, SIDE), np.uint8), []
    for left, top in np.random.default_rng(0).integers(SIDE - DIAMETER, size=(OBJECTS, 2)).tolist():
        pixels[top : top + DIAMETER, left : left + DIAMETER][disc] = 200
        mask = to_rle(mask_from_pixels(disc, left, top), (SIDE, SIDE))
        rows.append({"image_id": 0, "category_id": 1, "bbox": [left, top, *disc.shape], "segmentation": mask})
    Image.fromarray(pixels).save(root / "discs.png")
    images = [{"id": 0, "file_name": "discs.png", "height": SIDE, "width": SIDE}]
    document = {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "disc"}]}
    (root / "train.json").write_text(json.dumps(document))


def measure(root: Path, task: str) -> str:
    """Return the cost of making one batch at the image's full size, and of a forward and backward pass."""
    settings = [f"data.root={root}", f"task={task}", f"input.short_side={SIDE}", "train.batch_size=1"]
    config = load_config({}, [*SMALL, *settings, "proposal_target.samples=512"])
    model = build_detector(config, 1, load_pretrained=False).train()
    reset_peak()
    before = megabytes("VmRSS")
    (spec,) = training_batches(load_annotations(config).splits["train"].records, config, [0])
    start = time.process_time()
    batch = make_batch(spec, False)
    seconds, loading = time.process_time() - start, megabytes("VmHWM") - before
    torch.stack(list(model(batch).terms.values())).sum().backward()
    return (
        f"task={task}: {int(batch.gt.valid.sum())} objects. The batch takes {seconds:.2f} CPU s and "
        f"{loading:.0f} MB at the peak; with the step, {megabytes('VmHWM') - before:.0f} MB."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_dataset(Path(scratch))
        for task in ("boxes", "masks", "rotated"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:  # with its own peak
                print(fresh.submit(measure, Path(scratch), task).result(), flush=True)
