"""Dividing the available time among the model size, the input size and the length of a run.

docs/automatic.md explains the method. If the run uses tiles, an "image" in this module is one tile.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from frcnn.autoconfig.choices import (
    Choice,
    is_stated,
    length_is_stated,
    settings_of,
    with_choices,
    without_stated,
)
from frcnn.autoconfig.gain import expected_gain
from frcnn.autoconfig.input_size import DataSizes, input_options, input_with
from frcnn.autoconfig.recipe import (
    SIZES,
    VALIDATION_SHARE,
    ModelSize,
    batch_for,
    batch_options,
    lr_for,
    no_flip,
    rates_for_backbone,
    size_is_free,
    validation_interval,
)
from frcnn.autoconfig.scoring_time import fixed_scorings, scored_share, scoring_allowance
from frcnn.config import Config, with_settings
from frcnn.data.loader.batch_sampler import images_per_epoch
from frcnn.data.records import Dataset

CPU_MINUTES, GPU_MINUTES = 60, 480  # the longest that a run takes if the user gives no length or budget
ENOUGH_IMAGES, MAX_EPOCHS = 4000, 200  # a small dataset is repeated until either is reached
MIN_TRAINING_SHARE = 0.1  # training gets this share of a budget even if scoring alone would use all of it
# The work per image that does not grow with the image's size, as an equivalent number of pixels.
FIXED_PIXELS = np.array([50_000, 200_000])  # for training, and for scoring, which has far more RoIs


class Timing(NamedTuple):
    """How fast one config runs on this machine."""

    step: float  # seconds per training step
    # Seconds for one scoring. `Machine.measure` gives them for the whole validation split. A run's plan
    # reduces them to the share of the split that will be scored.
    scoring: float
    memory: int  # bytes at the peak, or 0 if the config could not be timed and the speeds are guesses
    accumulate: int  # the `train.accumulate` that the largest batch needs, or 0 if one image does not fit


class Machine(NamedTuple):
    """What the planner knows about the machine."""

    on_gpu: bool
    processes: int
    measure: Callable[[Config], Timing]
    elapsed: Callable[[], float]  # returns the seconds since the command began


class _Option(NamedTuple):
    """One combination of a model size and an input size. None keeps what the config has."""

    model: ModelSize | None
    input: Choice | None
    images: float  # the number of images that the run would train on
    gain: float


def choose_recipe(
    config: Config, dataset: Dataset, sizes: DataSizes, machine: Machine, own_backbone: bool
) -> list[Choice]:
    """Choose the model size, input size, batch size, learning rate and flips of a config with `auto`."""
    if not config.auto:
        return []
    free = size_is_free(config) and not own_backbone
    inputs = without_stated(config, input_options(config, sizes))
    batches = batch_options(config, machine.processes, machine.on_gpu)
    models = SIZES if free and (_seconds_left(config, machine) is not None or machine.on_gpu) else ()
    options = _ranked_options(config, dataset, machine, sizes, models, inputs, batches)

    # On a GPU, go down the ranking until a model fits into memory.
    for model in dict.fromkeys(option.model for option in options):
        best = next(option for option in options if option.model == model)
        size = model and _size_choice(model, config)
        shown = best.input
        if shown and shown is not inputs[-1]:
            shown = shown._replace(reason=f"{shown.reason} A larger input would leave too few steps.")
        chosen = [size if free else rates_for_backbone(config), shown, batch_for(best.images, batches)]
        choices = without_stated(config, chosen)
        if not (machine.on_gpu and models) or machine.measure(with_choices(config, choices)).accumulate:
            break
    rest = [
        lr_for(config, settings_of(choices)),
        no_flip(dataset.splits["train"].records, dataset.classes),
        Choice({"eval.keep_best": True}, "The weights with the best validation AP are saved too."),
    ]
    return choices + without_stated(config, rest)


def _size_choice(model: ModelSize, config: Config) -> Choice:
    """Return the choice of a model size, without the settings of a mask head that the task does not have."""
    unused = () if config.task == "masks" else ("mask_head.",)
    settings = {key: value for key, value in model.settings().items() if not key.startswith(unused)}
    return Choice(settings, f"The model of {model.name}.yaml makes best use of the time.")


def needs_timing(config: Config, machine: Machine) -> bool:
    """Return whether a timing of the final config would decide any setting."""
    checks_memory = config.auto and machine.on_gpu and not is_stated(config, "train.accumulate")
    return checks_memory or _seconds_left(config, machine) is not None


def choose_schedule(config: Config, epoch_steps: int, machine: Machine, timing: Timing) -> list[Choice]:
    """Choose the settings that depend on the timing: accumulation, validation interval and length."""
    choices, seconds = [], _seconds_left(config, machine)
    if config.auto and timing.accumulate > config.train.accumulate:
        reason = "The largest batch fits into the GPU's memory only in this many parts."
        choices += without_stated(config, [Choice({"train.accumulate": timing.accumulate}, reason)])
    if seconds is None:
        return choices

    wanted = _wanted_images(config, epoch_steps * config.train.batch_size) / config.train.batch_size
    needed = timing.scoring * fixed_scorings(config)
    available = max(seconds - needed, MIN_TRAINING_SHARE * seconds, 0)
    every = config.epochs_per_validation(1)
    if config.eval.every is None and not config.train.patience:
        steps = min(wanted, available / timing.step)
        # Validations may use VALIDATION_SHARE of `basis`, which keeps them within the time for scoring.
        basis = min(steps * timing.step, max(0, scoring_allowance(config) - needed) / VALIDATION_SHARE)
        choices.append(validation_interval(steps / epoch_steps, basis, timing.scoring))
        every = choices[-1].settings["eval.every"]
    if length_is_stated(config):
        return choices

    length = max(1, int(min(wanted, available / seconds_per_step(timing, every * epoch_steps))))
    if config.train.minutes:
        reason = "This length fills train.minutes. It is adjusted if the machine's speed changes."
        return [*choices, Choice({"train.steps": length, "train.replans": [[0, length]]}, reason)]
    if length < int(wanted):
        reason = f"Without train.minutes, a run is planned to take at most {seconds / 60:.0f} minutes."
    else:
        reason = "This length is enough for a dataset of this size."
    return [*choices, Choice({"train.steps": length}, reason)]


def seconds_per_step(timing: Timing, validation_steps: int) -> float:
    """Return the time of a step, with its share of a validation that runs every `validation_steps` steps."""
    return timing.step + (timing.scoring / validation_steps if validation_steps else 0)


def full_length_images(config: Config, epoch_images: int) -> int:
    """Return how many images a full-length run trains on: the config's epochs, or more on a small dataset."""
    return max(config.train.epochs * epoch_images, min(ENOUGH_IMAGES, MAX_EPOCHS * epoch_images))


def _ranked_options(
    config: Config,
    dataset: Dataset,
    machine: Machine,
    sizes: DataSizes,
    models: Sequence[ModelSize],
    inputs: Sequence[Choice],
    batches: Sequence[int],
) -> list[_Option]:
    """Return every combination of a model and an input size, best first.

    Only one combination is timed. Its time is scaled to the others by their pixels and their model's cost.
    """
    sections = [input_with(config.input, each) for each in inputs] or [config.input]
    resized = [sizes.at_input(section) for section in sections]
    epoch_images = images_per_epoch(dataset.splits["train"].records, sections[0])  # the same for all options
    val_images = images_per_epoch(dataset.splits["val"].records, sections[0])
    wanted, seconds = _wanted_images(config, epoch_images), _seconds_left(config, machine)

    # Time the largest input on a GPU, which a small one leaves idle, and the quickest input on a CPU.
    timed, batch = (-1, batches[len(batches) // 2]) if machine.on_gpu else (0, batches[0])
    timing = None
    if seconds is not None and max(len(models), len(inputs), len(batches)) > 1:
        settings = {**(inputs[timed].settings if inputs else {}), "train.batch_size": batch}
        timing = machine.measure(with_settings(config, settings))

    options = []
    for model in models or (None,):
        for choice, (sides, pixels) in zip(inputs or (None,), resized, strict=True):
            images = wanted
            if timing and seconds is not None:
                growth = (pixels + FIXED_PIXELS) / (resized[timed][1] + FIXED_PIXELS)
                step, scoring = growth * (model.cost if model else 1) * (timing.step, timing.scoring)
                scoring *= scored_share(config, scoring, val_images) * fixed_scorings(config)
                images = min(images, max(1, seconds - scoring) / step * batch)
            gain = expected_gain(sides, sizes.weights, images, len(dataset.classes))
            options.append(_Option(model, choice, images, gain * (model.accuracy if model else 1)))
    # An option that leaves time for the length that the user set ranks above every option that does not.
    needed = wanted if length_is_stated(config) else 0
    return sorted(options, key=lambda option: (option.images >= needed, option.gain), reverse=True)


def _seconds_left(config: Config, machine: Machine) -> float | None:
    """Return the time that the run may still take, or None if it has no time limit."""
    if config.train.minutes:
        return 60 * config.train.minutes - machine.elapsed()
    if config.auto and not length_is_stated(config):
        return 60 * (GPU_MINUTES if machine.on_gpu else CPU_MINUTES)
    return None


def _wanted_images(config: Config, epoch_images: int) -> float:
    """Return how many images the run trains on if time allows."""
    train = config.train
    if length_is_stated(config):
        return train.steps * train.batch_size if train.steps else train.epochs * epoch_images
    return math.inf if train.minutes else full_length_images(config, epoch_images)
