"""Check that resident memory does not grow over 2,000 small training steps."""

import sys
import tempfile
from pathlib import Path

from frcnn.config import load_config
from frcnn.training.loop import train
from scripts.stress.common import DEMO, SMALL, demo_data, megabytes

STEPS, EVERY, LIMIT_MB = 2000, 250, 20
readings: list[int] = []


def watch(task: str, done: int, total: int, detail: str = "") -> None:
    if task == "Training" and done % EVERY == 0:
        readings.append(round(megabytes("VmRSS")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [*SMALL, demo_data(Path(scratch, "data")), f"train.steps={STEPS}", "train.ema=0.99"]
        train(load_config(DEMO, overrides), Path(scratch, "run"), progress=watch)
    print(f"Resident memory every {EVERY} steps: {readings} MB")
    sys.exit(readings[-1] - readings[0] > LIMIT_MB)
