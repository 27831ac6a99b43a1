"""Sharing a machine's time among the model's size, the input size and the length of a run.

docs/automatic.md explains the method. An "image" here is a tile where there are tiles.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from frcnn.autoconfig.choices import Choice, is_stated, length_is_stated, open_choices, with_choices
from frcnn.autoconfig.input_size import Sizes, input_options
from frcnn.autoconfig.recipe import (
    MIN_BATCH,
    SIZES,
    ModelSize,
    batch_for,
    batch_sizes,
    lr_for,
    no_flip,
    rates_for_backbone,
    size_is_free,
    validation_interval,
)
from frcnn.config import Config
from frcnn.data.loader.batch_sampler import images_per_epoch, steps_per_epoch
from frcnn.data.records import Dataset

USUAL_MINUTES, USUAL_GPU_MINUTES = 60, 480  # the most that a run takes when it is given no length or budget
ENOUGH_IMAGES, MAX_EPOCHS = 4000, 200  # for a small dataset, likewise
MIN_TRAINING_SHARE = 0.1  # of a budget that scoring alone would use up
# The work for an image that does not grow with its size, as so many pixels. Scoring has far more RoIs.
FIXED_PIXELS = np.array([50_000, 200_000])  # in training, and in scoring
HALF_SEEN_SIDE, HALF_LEARNT_IMAGES = 6, 400  # in `expected_gain`
FEW_STEPS = 300


class Timing(NamedTuple):
    step: float  # seconds
    scoring: float  # seconds, for the whole validation split
    memory: int  # bytes at the peak, or 0 if unknown
    accumulate: int  # what the largest batch needs to fit into memory, or 0 if even one image does not


class Machine(NamedTuple):
    on_gpu: bool
    processes: int
    measure: Callable[[Config], Timing]
    elapsed: Callable[[], float]  # seconds since the command began


class _Option(NamedTuple):
    size: ModelSize | None  # None keeps the config's
    input: Choice | None
    images: float  # that the run would train on
    gain: float


def choose_recipe(config: Config, dataset: Dataset, machine: Machine, own_backbone: bool) -> list[Choice]:
    """All of `auto` but the anchors, which depend on this, and the length, which depends on those."""
    if not config.auto:
        return []
    records = dataset.splits["train"].records
    sizes, free = Sizes.of(records, config), size_is_free(config) and not own_backbone
    inputs, batches = input_options(config, sizes), batch_sizes(config, machine.processes, machine.on_gpu)
    seconds = _seconds_left(config, machine)
    models = SIZES if free and (seconds is not None or machine.on_gpu) else ()
    options = _ranked(config, dataset, machine, sizes, models, inputs, batches)

    for model in dict.fromkeys(option.size for option in options):
        best = next(option for option in options if option.size == model)
        size = model and Choice(model.settings(), f"{model.name}.yaml is the size that suits the time.")
        shown = best.input
        if shown and shown is not inputs[-1]:
            more = inputs[-1].overrides[-1 if "input.tile" in shown.settings else 0]
            shown = shown._replace(reason=f"{shown.reason} With more time it would rise toward {more}.")
        chosen = [size if free else rates_for_backbone(config), shown, batch_for(best.images, batches)]
        choices = open_choices(config, chosen)
        if not (machine.on_gpu and models) or machine.measure(with_choices(config, choices)).accumulate:
            break
    rest = [
        lr_for(with_choices(config, choices)),
        no_flip(records, dataset.classes),
        Choice({"eval.keep_best": True}, "The weights that validate best are saved beside the last."),
    ]
    return choices + open_choices(config, rest)


def needs_timing(config: Config, machine: Machine) -> bool:
    fits_memory = config.auto and machine.on_gpu and not is_stated(config, "train.accumulate")
    return fits_memory or _seconds_left(config, machine) is not None


def choose_length(config: Config, dataset: Dataset, machine: Machine, timing: Timing) -> list[Choice]:
    """With the validations and the accumulation, which the timing decides too."""
    choices, seconds = [], _seconds_left(config, machine)
    if config.auto and timing.accumulate > config.train.accumulate:
        reason = "So the largest images, with the most objects, fit into the GPU's memory."
        choices += open_choices(config, [Choice({"train.accumulate": timing.accumulate}, reason)])
    if seconds is None:
        return choices

    epoch_steps = steps_per_epoch(dataset.splits["train"].records, config)
    wanted = _wanted_images(config, epoch_steps * config.train.batch_size) / config.train.batch_size
    steps = min(wanted, _training_seconds(seconds, timing.scoring) / timing.step)
    if config.eval.every is None and not config.train.patience:
        choices.append(validation_interval(steps / epoch_steps, steps * timing.step, timing.scoring))
    if length_is_stated(config):
        return choices

    every = with_choices(config, choices).epochs_per_validation(1)
    step_seconds = timing.step + (timing.scoring / (every * epoch_steps) if every else 0)
    length = max(1, int(min(wanted, _training_seconds(seconds, timing.scoring) / step_seconds)))
    suited = math.ceil(
        _suited_images(config, epoch_steps * config.train.batch_size) / config.train.batch_size
    )
    if config.train.minutes:
        settings = {"train.steps": length, "train.replans": [[0, length]]}
        reason = "That fills the budget, and changes if the machine's speed does."
    else:
        settings = {"train.steps": length}
        reason = (
            f"That fits into {seconds / 60:.0f} minutes." if length < int(wanted) else "That suits the data."
        )
    if length < 0.9 * suited:
        minutes = math.ceil((suited * step_seconds + timing.scoring + machine.elapsed()) / 60)
        reason += f" The data suits {suited} steps, which at this size need train.minutes={minutes}."
    if length < FEW_STEPS:
        reason += f" Under {FEW_STEPS} steps, expect a poor model."
    return [*choices, Choice(settings, f"{length / epoch_steps:.1f} epochs. {reason}")]


def expected_gain(sides: np.ndarray, weights: np.ndarray, images: float, num_classes: int) -> float:
    """A rule of thumb to rank options by: AP levels off with an object's pixels, and with the images seen."""
    seen = float(weights @ (sides / (sides + HALF_SEEN_SIDE)))
    return seen * images / (images + HALF_LEARNT_IMAGES * num_classes**0.25)


def _ranked(
    config: Config,
    dataset: Dataset,
    machine: Machine,
    sizes: Sizes,
    models: Sequence[ModelSize],
    inputs: Sequence[Choice],
    batches: Sequence[int],
) -> list[_Option]:
    """Best first. One timing is scaled to every option, by its pixels and its model's cost."""
    train = dataset.splits["train"].records
    configs = [with_choices(config, open_choices(config, [each])) for each in inputs] or [config]
    shown = [sizes.shown(each.input) for each in configs]
    per_epoch = images_per_epoch(train, configs[0].input)  # the options' tiles differ only in their zoom
    wanted, seconds = _wanted_images(config, per_epoch), _seconds_left(config, machine)

    timing, timed = (
        None,
        -1 if machine.on_gpu else 0,
    )  # a GPU is idle at a small size, and a CPU slow at a large
    batch = batches[len(batches) // 2 if machine.on_gpu else 0]
    if seconds is not None and max(len(models), len(inputs), len(batches)) > 1:
        timing = machine.measure(with_choices(configs[timed], [Choice({"train.batch_size": batch}, "")]))

    options = []
    for model in models or (None,):
        for choice, (sides, pixels) in zip(inputs or (None,), shown, strict=True):
            images = wanted
            if timing and seconds is not None:
                growth = (pixels + FIXED_PIXELS) / (shown[timed][1] + FIXED_PIXELS)
                step, scoring = growth * (model.cost if model else 1) * (timing.step, timing.scoring)
                affordable = max(1, seconds - scoring) / step * batch
                images = min(images, affordable)
            gain = expected_gain(sides, sizes.weights, images, len(dataset.classes))
            options.append(_Option(model, choice, images, gain * (model.accuracy if model else 1)))
    needed = wanted if length_is_stated(config) else FEW_STEPS * MIN_BATCH  # before all else
    return sorted(options, key=lambda option: (min(option.images, needed), option.gain), reverse=True)


def _seconds_left(config: Config, machine: Machine) -> float | None:
    """None where time decides nothing."""
    if config.train.minutes:
        return 60 * config.train.minutes - machine.elapsed()
    if config.auto and not length_is_stated(config):
        return 60 * (USUAL_GPU_MINUTES if machine.on_gpu else USUAL_MINUTES)
    return None


def _training_seconds(seconds: float, scoring: float) -> float:
    return max(seconds - scoring, MIN_TRAINING_SHARE * seconds, 0)


def _wanted_images(config: Config, per_epoch: int) -> float:
    """How many the run trains on if time allows."""
    train = config.train
    if length_is_stated(config):
        return train.steps * train.batch_size if train.steps else train.epochs * per_epoch
    return math.inf if train.minutes else _suited_images(config, per_epoch)


def _suited_images(config: Config, per_epoch: int) -> int:
    """The config's epochs, or more where those are too few steps."""
    return max(config.train.epochs * per_epoch, min(ENOUGH_IMAGES, MAX_EPOCHS * per_epoch))
