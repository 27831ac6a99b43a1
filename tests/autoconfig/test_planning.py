"""The automatic choices, on made-up labels and a made-up machine."""

import math

import pytest

from frcnn.autoconfig.choices import with_choices
from frcnn.autoconfig.planning import Machine, Timing, choose_length, choose_recipe, needs_timing
from frcnn.autoconfig.recipe import SIZES, no_flip
from frcnn.config import load_config
from frcnn.data.loader.batch_sampler import images_per_epoch
from frcnn.data.records import Dataset, Split
from tests.helpers import record

SMALL, USUAL, LARGE = (load_config(size.name) for size in SIZES)


def data(size, side, images=400, objects=3, aspect=1):
    boxes = [[0, 0, side * aspect, side]] * objects
    train, val = ([record(boxes, size=size, id=i) for i in range(count)] for count in (images, images // 8))
    splits = {"train": Split("train", train, [1]), "val": Split("val", val, [1])}
    return Dataset("voc", list("abcdefg"), splits, False, [])


def chosen(dataset, *overrides, name="custom", speed=1.0, gpu=False, processes=1, fits=lambda config: 1):
    """At a `speed` of 1, an image of 320 pixels takes the usual model 0.3 s."""
    timed = []

    def measure(config):
        timed.append(config)
        cost = {SMALL.model.backbone: 0.45, LARGE.model.backbone: 3}.get(config.model.backbone, 1)
        image = 0.3 * cost * (0.4 + 0.6 * (config.input.usual_side / 320) ** 2) / speed
        scored = images_per_epoch(dataset.splits["val"].records, config.input)
        return Timing(image * config.train.batch_size / processes, image / 2 * scored, 0, fits(config))

    config, machine = load_config(name, overrides), Machine(gpu, processes, measure, lambda: 10)
    config = with_choices(config, choose_recipe(config, dataset, machine, own_backbone=False))
    if not needs_timing(config, machine):
        return config, None, timed
    timing = measure(config)
    config = with_choices(config, choose_length(config, dataset, machine, timing))
    return config, ((config.train.steps or 0) * timing.step + timing.scoring + 10) / 60, timed


@pytest.mark.parametrize(
    ("size", "side", "expected"),
    [
        ((200, 200), 40, 200),  # never enlarged without need
        ((480, 640), 90, 480),
        ((256, 256), 10, 416),  # until the objects are 16 px
        ((256, 256), 3, 512),  # but at most twice
        ((3000, 4000), 600, USUAL.input.short_side),
        ((1500, 2000), 55, 896),  # until the objects are 32 px
    ],
)
def test_with_a_fixed_length_the_labels_decide_the_size_and_nothing_is_timed(size, side, expected):
    config, _, timed = chosen(data(size, side), "train.steps=700")
    assert (config.input.short_side, config.input.tile, timed) == (expected, None, [])
    assert (config.model, config.train) == (USUAL.model, load_config("custom", ["train.steps=700"]).train)


def test_a_long_image_keeps_its_own_size():
    config, _, _ = chosen(data((375, 1242), 40), "train.steps=700")
    assert (config.input.short_side, config.input.long_side) == (375, 1242)


def test_small_objects_in_large_images_get_tiles_unless_the_user_sized_the_input():
    mosaic = data((2048, 2048), 10, images=16)
    assert chosen(mosaic, "train.minutes=20")[0].input.tile == 320
    for override in ("input.short_side=640", "input.tile=null", "input.long_side=800"):
        assert chosen(mosaic, "train.minutes=20", override)[0].input.tile is None
    assert chosen(mosaic, "train.minutes=20", "input.tile=500")[0].input.usual_side == 500
    assert chosen(data((2048, 2048), 10, aspect=150), "train.minutes=20")[0].input.tile is None


def test_more_time_buys_a_larger_model_input_and_batch_and_the_plan_fills_the_budget():
    plans = [chosen(data((480, 640), 30), f"train.minutes={minutes}") for minutes in (2, 20, 200, 2000)]
    for (_, expected, _), minutes in zip(plans, (2, 20, 200, 2000), strict=True):
        assert 0.93 * minutes < expected <= minutes
    first, last = plans[0][0], plans[-1][0]
    assert (first.model, first.input.short_side, first.train.batch_size) == (SMALL.model, 256, 2)
    assert (last.model, last.input.short_side, last.train.batch_size) == (
        LARGE.model,
        480,
        USUAL.train.batch_size,
    )
    assert chosen(data((480, 640), 30), "train.minutes=1")[0].eval.every == 0 < last.eval.every
    assert first.train.lr == pytest.approx(SMALL.train.lr * math.sqrt(2 / USUAL.train.batch_size), rel=0.01)


def test_without_a_budget_a_cpu_trains_for_what_suits_the_data_or_for_an_hour():
    config, minutes, _ = chosen(data((200, 200), 40, images=1800))
    assert 55 < minutes <= 60.2 and not config.train.replans
    config, minutes, _ = chosen(data((200, 200), 40, images=1800), speed=50)
    assert config.train.steps * config.train.batch_size == USUAL.train.epochs * 1800
    config, _, _ = chosen(data((200, 200), 40, images=16), speed=50)
    assert config.train.steps * config.train.batch_size == 200 * 16


def test_what_the_user_sets_wins_and_the_rest_adapts():
    dataset, budget = data((480, 640), 30), "train.minutes=5"
    given = [
        "input.short_side=448",
        "train.batch_size=8",
        "train.lr=0.5",
        "model.fpn_channels=48",
        "eval.every=3",
    ]
    config, minutes, _ = chosen(dataset, budget, *given)
    assert config.stated() == {**config.stated(), **load_config({}, [budget, *given]).stated()}
    assert (config.input.short_side, config.train.batch_size, config.train.lr) == (448, 8, 0.5)
    assert (config.model.fpn_channels, config.model.backbone, minutes <= 5) == (
        48,
        SMALL.model.backbone,
        True,
    )
    assert chosen(dataset, budget, name="custom_large")[0].model == LARGE.model
    assert chosen(dataset, "train.minutes=9000", name="custom_small")[0].model == SMALL.model
    assert chosen(dataset, budget, f"model.backbone={USUAL.model.backbone}")[0].model == USUAL.model
    inherited = chosen(dataset, budget, "train.init_from=earlier")[0]
    assert (inherited.model, inherited.input) == (USUAL.model, USUAL.input)
    assert chosen(dataset, budget, "train.optimizer=sgd")[0].train.lr is None
    assert chosen(dataset, budget, "train.accumulate=4", processes=3)[0].train.batch_size == 12

    config, minutes, _ = chosen(dataset, "train.minutes=20", "train.steps=1000")
    assert config.train.steps == 1000 and 15 < minutes <= 20


def test_a_budget_sets_only_the_length_of_another_recipe():
    voc = load_config("voc")
    config, minutes, _ = chosen(data((375, 500), 90), "train.minutes=30", name="voc")
    assert (config.input, config.model, config.train.batch_size) == (
        voc.input,
        voc.model,
        voc.train.batch_size,
    )
    assert 28 < minutes <= 30


def test_a_gpu_takes_the_largest_model_that_fits_its_memory():
    def fits(config):
        return 0 if config.model.backbone == LARGE.model.backbone else 2

    assert chosen(data((480, 640), 30), gpu=True, speed=100)[0].model == LARGE.model
    config, _, _ = chosen(data((480, 640), 30), gpu=True, speed=100, fits=fits)
    assert (config.model, config.train.accumulate) == (USUAL.model, 2)


@pytest.mark.parametrize(
    ("classes", "objects", "aspect", "mirrored"),
    [
        (["cat", "textile", "bright_spot"], 3, 3, True),
        (["cell"], 100, 1, True),
        (["0", "1", "2"], 3, 1, True),
        (["word"], 3, 1, False),
        (["stop", "turnLeft"], 3, 1, False),
        (list("0123456789"), 3, 1, False),
        (["question", "answer"], 100, 3, False),
    ],
)
def test_text_and_sided_classes_are_not_mirrored(classes, objects, aspect, mirrored):
    records = data((800, 600), 12, images=8, objects=objects, aspect=aspect).splits["train"].records
    assert (no_flip(records, classes) is None) == mirrored
