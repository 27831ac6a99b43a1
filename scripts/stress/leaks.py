"""CPU time of the leak gate on drawn JPEGs, and how many planted copies it finds.

python -m scripts.stress.leaks [IMAGES]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from frcnn.data.records import Record
from frcnn.data.splits.duplicates import Images, groups, matches
from frcnn.data.splits.history import UNTRAINED
from frcnn.data.splits.signatures import sign
from frcnn.structures.instances import Instances
from scripts.stress.common import megabytes

WIDTH, HEIGHT, COPY_EVERY = 128, 96, 100


def draw(folder: Path, count: int, fixed_camera: bool) -> tuple[list[Record], list[Record]]:
    """Images with one object each, and a coarser JPEG of every hundredth. A fixed camera has one ground."""
    rng = np.random.default_rng(0)
    images: list[Record] = []
    copies: list[Record] = []
    for number in range(count):
        colors = np.random.default_rng(0 if fixed_camera else number).integers(0, 256, (6, 8, 3), np.uint8)
        image = Image.fromarray(colors).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
        x, y, width, height = rng.integers([0, 0, 8, 8], [WIDTH - 32, HEIGHT - 32, 32, 32]).tolist()
        image.paste("red", box := (x, y, x + width, y + height))
        no, yes = np.zeros(1, bool), np.ones(1, bool)
        objects = Instances(
            boxes=np.array([box], float),
            labels=np.zeros(1, int),
            areas=np.ones(1),
            difficult=no,
            crowd=no,
            usable=yes,
        )
        for records, quality in [(images, 90), (copies, 50)][: 1 + (number % COPY_EVERY == 0)]:
            image.save(path := folder / f"{number}-{quality}.jpg", quality=quality)
            records.append(Record(number, str(path), HEIGHT, WIDTH, 1, objects))
    return images, copies


def measure(images: Images, copies: Images) -> str:
    """The gate's three searches: for groups, and from each side of a holdout to the other."""
    count = len(images.records)
    train, val = images.subset(range(count // 5, count)), images.subset(range(count // 5))
    start = time.process_time()
    found = groups(images)
    matches(train, val.signatures)
    matches(val, train.signatures)
    seconds = time.process_time() - start
    return (
        f"{count:,} images: {seconds:.1f} s to search, {len(found):,} groups, "
        f"{len(matches(copies, images.signatures))} of {len(copies.records)} copies found"
    )


if __name__ == "__main__":
    total = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
    for fixed in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            records, copied = draw(Path(scratch), total // 4 if fixed else total, fixed)
            began = time.process_time()
            signed = Images(records, sign(records))
            title = "One ground" if fixed else "Distinct grounds"
            print(f"{title}: {time.process_time() - began:.1f} s to decode")
            for size in (len(records) // 4, len(records)):
                planted = copied[: size // COPY_EVERY]
                print(" ", measure(signed.subset(range(size)), Images(planted, sign(planted))), flush=True)
            history = len(UNTRAINED.extended(signed.signatures).to_json())
            print(f"  {history / len(records):.0f} bytes per image saved; peak {megabytes('VmHWM'):.0f} MB")
