"""Track objects in a drawn video of ten minutes, and print the memory in use after each minute.

Usage: python -m scripts.stress.long_video RUN [key=value ...]

The video shows coloured rectangles that cross it one after the other, so that tracks start and end.
"""

import sys
import tempfile
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np

import frcnn
from frcnn.predict.video_writer import VideoWriter
from scripts.stress.common import megabytes

MINUTES, RATE, HEIGHT, WIDTH = 10, 15, 64, 96
CROSSING = 60  # the frames from one rectangle's start to the next one's; the last third of them is empty
COLORS = ((230, 30, 30), (30, 200, 30), (40, 60, 240))


def draw_video(path: Path) -> None:
    with closing(VideoWriter(path, RATE, Fraction(1), path.name)) as writer:
        for number in range(MINUTES * 60 * RATE):
            pixels, (crossing, step) = np.full((HEIGHT, WIDTH, 3), 20, np.uint8), divmod(number, CROSSING)
            if step < CROSSING * 2 // 3:
                pixels[16:44, 10 + step : 34 + step] = COLORS[crossing % len(COLORS)]
            writer.write(number / RATE, pixels)


def report(task: str, done: int, total: int, detail: str = "") -> None:
    if total > 1 and done % (60 * RATE) == 0:
        print(f"minute {done // (60 * RATE)}: {megabytes('VmRSS'):.1f} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        draw_video(video := Path(folder, "long.mp4"))
        out = frcnn.predict(
            sys.argv[1], video, *sys.argv[2:], out=Path(folder, "out"), track=True, progress=report
        )
        print(f"{MINUTES * 60 * RATE // CROSSING} rectangles were drawn.\n{(out / 'counts.csv').read_text()}")
