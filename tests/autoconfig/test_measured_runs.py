"""The planner, held to the step times and scores of real runs."""

import numpy as np
import pytest

from frcnn.autoconfig.fitting import fit_config
from frcnn.autoconfig.gain import HALF_GAIN_IMAGES
from frcnn.autoconfig.planning import Machine, Timing
from frcnn.config import load_config
from frcnn.data.records import Dataset, Split
from scripts.fit_planner import SMALL, fit_error, read_runs, small_cost
from tests.helpers import record

MEASURED = read_runs()
BUDGETS = sorted({(name, run.minutes) for name, data in MEASURED.items() for run in data.runs if run.minutes})
MODELS = {load_config(name).model.backbone: name for name in ("custom_small", "custom")}


def dataset_like(data):
    boxes = [[0, 0, side, side] for side in data.object_sides * data.image_size[0]]
    splits = {
        name: Split(name, [record(boxes, size=data.image_size, id=i) for i in range(count)], [1])
        for name, count in (("train", data.train_images), ("val", data.val_images))
    }
    return Dataset("voc", [f"class {i}" for i in range(data.classes)], splits, False, [])


def step_seconds(data, config):
    """Interpolate the small model's measured times, and scale them by the medium model's if it is used."""
    small = sorted((run.short_side, run.step_seconds) for run in data.runs if run.model == SMALL.name)
    sides, seconds = zip(*small, strict=True)
    scale = 1 if MODELS[config.model.backbone] == SMALL.name else 1 / small_cost([data])
    return float(np.interp(config.input.short_side, sides, seconds)) * scale * config.train.batch_size / 2


@pytest.mark.parametrize(("name", "minutes"), BUDGETS)
def test_the_planner_chooses_a_run_that_scored_within_half_a_point_of_the_best(name, minutes):
    data = MEASURED[name]
    machine = Machine(False, 1, lambda config: Timing(step_seconds(data, config), 20, 0, 1), lambda: 25)
    given = load_config("custom", ["anchors=fpn", f"train.minutes={minutes}"])
    chosen = fit_config(given, dataset_like(data), machine).config

    rivals = [run for run in data.runs if run.minutes == minutes]
    same_model = [run for run in rivals if run.model == MODELS[chosen.model.backbone]]
    nearest = min(same_model, key=lambda run: abs(run.short_side - chosen.input.short_side))
    assert abs(nearest.short_side - chosen.input.short_side) <= 32
    assert nearest.ap >= max(run.ap for run in rivals) - 0.005


def test_the_constants_fit_the_runs():
    datasets = list(MEASURED.values())
    assert fit_error(datasets, HALF_GAIN_IMAGES, SMALL.accuracy) < 0.65
    assert small_cost(datasets) == pytest.approx(SMALL.cost, abs=0.02)
