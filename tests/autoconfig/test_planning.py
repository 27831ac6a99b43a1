"""The automatic choices, on made-up labels and a made-up machine."""

import logging
import math
import re

import pytest
import torch

from frcnn.autoconfig.fitting import fit_config
from frcnn.autoconfig.planning import Machine, Timing
from frcnn.autoconfig.recipe import SIZES, no_flip
from frcnn.autoconfig.summary import report_plan
from frcnn.config import load_config
from frcnn.data.loader.batch_sampler import images_per_epoch
from frcnn.data.records import Dataset, Split
from frcnn.utils.runtime import Runtime
from tests.helpers import record

SMALL, USUAL, LARGE = (load_config(size.name) for size in SIZES)


def data(size, side, images=400, objects=3, aspect=1):
    boxes = [[0, 0, side * aspect, side]] * objects
    train, val = ([record(boxes, size=size, id=i) for i in range(count)] for count in (images, images // 8))
    splits = {"train": Split("train", train, [1]), "val": Split("val", val, [1])}
    return Dataset("voc", list("abcdefg"), splits, False, [])


def planned(dataset, *overrides, name="custom", speed=1.0, gpu=False, processes=1, fits=lambda config: 1):
    """Return the plan and the timed configs. At `speed` 1, the medium model takes 0.3 s at 320 pixels."""
    timed = []

    def measure(config):
        timed.append(config)
        cost = {SMALL.model.backbone: 0.5, LARGE.model.backbone: 3.5}.get(config.model.backbone, 1)
        image = 0.3 * cost * (0.4 + 0.6 * (config.input.usual_side / 320) ** 2) / speed
        scored = images_per_epoch(dataset.splits["val"].records, config.input)
        return Timing(image * config.train.batch_size / processes, image / 2 * scored, 0, fits(config))

    config = load_config(name, ["anchors=fpn", *overrides])  # fitting the anchors would only take time
    return fit_config(config, dataset, Machine(gpu, processes, measure, lambda: 10)), timed


def chosen(*args, **kwargs):
    """Return the planned config, the minutes for its steps and its final scoring, and the timed configs."""
    plan, timed = planned(*args, **kwargs)
    timing = plan.timing
    return plan.config, timing and (plan.steps * timing.step + timing.scoring + 10) / 60, timed


def summary(caplog, plan, dry_run=False):
    caplog.clear()
    with caplog.at_level(logging.INFO, "frcnn"):
        report_plan(plan, Runtime(torch.device("cpu"), "fp32"), dry_run)
    return "\n".join(caplog.messages)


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


def test_a_length_that_no_option_reaches_does_not_change_the_choice():
    dataset = data((480, 640), 12)
    free, bounded = (chosen(dataset, "train.minutes=30", *length)[0] for length in ([], ["train.epochs=500"]))
    assert (bounded.model, bounded.input) == (free.model, free.input)
    assert free.input.short_side > 256


def test_scoring_that_the_time_share_cannot_shorten_is_charged_in_full():
    dataset = data((480, 640), 12, images=800)  # its 100 validation images are always all scored
    limited, unlimited = (
        chosen(dataset, "train.minutes=5", f"eval.time_share={share}")[0] for share in (0.01, "null")
    )
    assert (limited.model, limited.input) == (unlimited.model, unlimited.input)


def test_the_choice_of_the_medium_model_has_a_reason_too(caplog):
    plan, _ = planned(data((480, 640), 30), "train.minutes=20")
    assert plan.config.model == USUAL.model
    assert "The model of custom.yaml" in summary(caplog, plan, dry_run=True)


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


def test_a_training_prints_a_few_lines_and_a_dry_run_every_reason(caplog):
    plan, _ = planned(data((480, 640), 30, objects=100), "train.minutes=2")
    brief, full = summary(caplog, plan), summary(caplog, plan, dry_run=True)
    assert len(brief.splitlines()) <= 7 and f"{plan.steps} steps" in brief
    assert "proposal.post_nms_test=800" in full
    assert all(choice.reason in full and choice.reason not in brief for choice in plan.choices)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("size", [(480, 640), (2048, 2048)])
def test_the_summary_gives_one_object_size_and_no_hint_that_was_rejected(size, dry_run, caplog):
    plan, _ = planned(data(size, 5, images=16), "train.minutes=2")
    text = summary(caplog, plan, dry_run)
    zoom = plan.config.input.tile_zoom if plan.config.input.tile else plan.config.input.short_side / size[0]
    assert re.findall(r"(\d+) px across", text) == [f"{5 * zoom:.0f}"] and 5 * zoom < 8
    assert not re.search("(?i)raise input", text)


def test_a_size_that_the_user_set_gets_a_hint_when_it_loses_objects(caplog):
    def text(*overrides):
        return summary(caplog, planned(data((480, 640), 20, aspect=5), "train.steps=700", *overrides)[0])

    assert "about 5 px across" in text("input.short_side=120")
    assert "raise input.short_side" in text("input.short_side=120")
    assert "raise input" not in text("input.short_side=480")
    assert "100% of the objects are longer than a tile" in text("input.tile=64")


def test_the_suggested_budget_is_enough_for_a_full_length_run():
    dataset, fixed = data((480, 640), 30), ["input.short_side=320", "train.batch_size=4", "eval.every=0"]
    short, _ = planned(dataset, "train.minutes=5", *fixed, name="custom_small")
    minutes = math.ceil(short.full_length_seconds / 60)
    full, _ = planned(dataset, f"train.minutes={minutes}", *fixed, name="custom_small")
    assert full.steps == pytest.approx(SMALL.train.epochs * 400 / 4, rel=0.05)
    assert full.full_length_seconds is None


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


def test_scoring_gets_at_most_a_tenth_of_a_budget_and_training_gets_the_rest(caplog):
    dataset = data((375, 500), 90, images=80)
    dataset.splits["val"].records[:] *= 200
    plan, _ = planned(dataset, "train.minutes=10")
    everything, _ = planned(dataset, "train.minutes=10", "eval.time_share=null")
    assert plan.timing.scoring == pytest.approx(60) and everything.timing.scoring > 100
    assert plan.steps > 1.05 * everything.steps and plan.config.eval.every == 0
    assert "score a random subset" in summary(caplog, plan) and "subset" not in summary(caplog, everything)
