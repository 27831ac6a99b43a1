"""Fit the planner's constants to measured runs, and print them. docs/automatic.md describes the runs."""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from frcnn.autoconfig.gain import HALF_GAIN_IMAGES, expected_gain
from frcnn.autoconfig.recipe import SIZES

RUNS_FILE = Path(__file__).with_name("planner_runs.yaml")
BATCH_SIZE = 2  # of every run
SMALL = SIZES[0]


class Run(NamedTuple):
    model: str  # the shipped config of the model's size
    short_side: int
    minutes: float | None  # None for a run with a fixed number of steps
    steps: int
    step_seconds: float
    ap: float


class Measured(NamedTuple):
    """A summary of one dataset, and the runs on it."""

    image_size: tuple[int, int]  # the median shorter and longer side
    train_images: int
    val_images: int
    classes: int
    object_sides: np.ndarray  # ten quantiles of the objects' shorter side, as shares of the image's
    runs: list[Run]


def read_runs() -> dict[str, Measured]:
    """Return the measurements of each dataset, by its name."""
    datasets = yaml.safe_load(RUNS_FILE.read_text(encoding="utf-8"))
    for entry in datasets.values():
        entry.update(object_sides=np.array(entry["object_sides"]), runs=[Run(*row) for row in entry["runs"]])
    return {name: Measured(**entry) for name, entry in datasets.items()}


def fit_error(datasets: list[Measured], half_gain_images: float, small_accuracy: float) -> float:
    """Return the root mean square error, in points of AP, of predicting each run's AP from its gain.

    The planner compares options only within a dataset, so each dataset gets its own straight line.
    """
    accuracies = {size.name: size.accuracy for size in SIZES} | {SMALL.name: small_accuracy}
    errors = []
    for data in datasets:
        weights = np.full(len(data.object_sides), 1 / len(data.object_sides))
        gains = []
        for run in data.runs:
            sides, images = data.object_sides * run.short_side, run.steps * BATCH_SIZE
            gain = expected_gain(sides, weights, images, data.classes, half_gain_images)
            gains.append(gain * accuracies[run.model])
        points = [100 * run.ap for run in data.runs]
        errors.append(np.polyval(np.polyfit(gains, points, 1), gains) - points)
    return float(np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def small_cost(datasets: list[Measured]) -> float:
    """Return the time of the small model's step, as a share of the medium model's at the same input size."""
    shares = [
        small.step_seconds / medium.step_seconds
        for data in datasets
        for small, medium in product(data.runs, repeat=2)
        if (small.model, medium.model) == (SMALL.name, SIZES[1].name)
        and (small.short_side, small.minutes) == (medium.short_side, medium.minutes)
    ]
    return float(np.mean(shares))


def main() -> None:
    datasets = list(read_runs().values())
    best = min(product(range(50, 1001, 25), np.arange(0.7, 1, 0.01)), key=lambda c: fit_error(datasets, *c))
    rows = {
        "fitted": (*best, small_cost(datasets)),
        "in use": (HALF_GAIN_IMAGES, SMALL.accuracy, SMALL.cost),
    }
    for name, (images, accuracy, cost) in rows.items():
        print(
            f"{name}: HALF_GAIN_IMAGES is {images}. The small model has accuracy {accuracy:.2f} and cost "
            f"{cost:.2f}. The error is {fit_error(datasets, images, accuracy):.2f} points of AP."
        )


if __name__ == "__main__":
    main()
