"""Measures the CPU time of the search for copies and look-alikes, and how many planted copies it finds.

python -m scripts.stress.leaks [IMAGES]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.data.records import Record
from frcnn.data.splits.copies import copy_pairs
from frcnn.data.splits.groups import find_groups
from frcnn.data.splits.look_alikes import look_alike_pairs
from frcnn.data.splits.signatures import SignedImages, sign
from frcnn.structures.instances import Instances
from scripts.stress.common import megabytes

WIDTH, HEIGHT, COPY_EVERY = 128, 96, 100


def draw(folder: Path, count: int, fixed_camera: bool) -> tuple[list[Record], list[Record]]:
    """Return images with one object each, and a copy of every hundredth at a lower JPEG quality."""
    rng = np.random.default_rng(0)
    images: list[Record] = []
    copies: list[Record] = []
    for number in range(count):
        colors = np.random.default_rng(0 if fixed_camera else number).integers(0, 256, (6, 8, 3), np.uint8)
        image = Image.fromarray(colors).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
        x, y, width, height = rng.integers([0, 0, 8, 8], [WIDTH - 32, HEIGHT - 32, 32, 32]).tolist()
        image.paste("red", box := (x, y, x + width, y + height))
        objects = Instances.labelled(np.array([box], float), np.zeros(1, int))
        for records, quality in [(images, 90), (copies, 50)][: 1 + (number % COPY_EVERY == 0)]:
            image.save(path := folder / f"{number}-{quality}.jpg", quality=quality)
            records.append(Record(number, str(path), HEIGHT, WIDTH, 1, objects))
    return images, copies


def measure(images: SignedImages, copies: list[Record]) -> str:
    """Time the searches that drawing a holdout needs, and count the planted copies that are found."""
    count = len(images.records)
    train, val = images.signatures[count // 5 :], images.signatures[: count // 5]
    start = time.process_time()
    find_groups(images, None)
    copy_pairs(val, train)
    look_alike_pairs(val, train)
    seconds = time.process_time() - start
    found = len(set(copy_pairs(sign(copies), images.signatures)[:, 0]))
    return f"{seconds:.1f} s to search, {found} of {len(copies)} copies found"


if __name__ == "__main__":
    total = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    for fixed in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            records, copied = draw(Path(scratch), total, fixed)
            began = time.process_time()
            signed = SignedImages(records, sign(records))
            title = f"{total:,} images on {'one ground' if fixed else 'distinct grounds'}"
            print(f"{title}: {time.process_time() - began:.1f} s to decode, {measure(signed, copied)}")
    print(f"Peak memory: {megabytes('VmHWM'):.0f} MB")
