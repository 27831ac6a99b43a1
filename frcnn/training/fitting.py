"""Fitting a new run's config to its data and its machine, and saying what was chosen."""

from typing import Any, NamedTuple

from frcnn.autoconfig.anchors_and_limits import most_objects, with_anchors_for, with_bags_for, with_limits_for
from frcnn.autoconfig.choices import Choice, with_choices
from frcnn.autoconfig.planning import Machine, Timing, choose_length, choose_recipe, needs_timing
from frcnn.config import Config
from frcnn.data.loader.batch_sampler import steps_per_epoch
from frcnn.data.loader.batches import loader_workers
from frcnn.data.records import Dataset
from frcnn.training import budget
from frcnn.training.job import Request
from frcnn.training.timing import measure
from frcnn.utils.progress import Progress
from frcnn.utils.runtime import Runtime


class Fitted(NamedTuple):
    config: Config
    choices: list[Choice]
    notes: list[str]
    timing: Timing | None  # None where it would decide nothing
    expected_seconds: float | None  # of the whole command

    def record(self, dataset: Dataset) -> dict[str, Any]:
        """What run.json keeps, so that a resumed run need not choose or time anything."""
        train = self.config.train
        most = None if train.length_is_from_budget else _length(self.config, dataset)
        return {
            "chosen": [override for choice in self.choices for override in choice.overrides],
            "budget": {"timing": self.timing, "most": most} if train.minutes else None,
        }

    def figures(self, dataset: Dataset, runtime: Runtime) -> dict[str, Any]:
        """For `--dry-run --json`."""
        return {
            "choices": [{"overrides": each.overrides, "reason": each.reason} for each in self.choices],
            "steps": _length(self.config, dataset),
            "minutes": self.expected_seconds and self.expected_seconds / 60,
            "seconds_per_step": self.timing and self.timing.step,
            "scoring_seconds": self.timing and self.timing.scoring,
            "memory_bytes": self.timing and (self.timing.memory or None),
            "device": runtime.device.type,
            "precision": runtime.precision,
            "workers": loader_workers(self.config.data, runtime.device),
            "config": self.config.model_dump(mode="json"),
        }


def fit(
    request: Request,
    config: Config,
    dataset: Dataset,
    runtime: Runtime,
    processes: int,
    progress: Progress,
    always_time: bool = False,
) -> Fitted:
    def timer(option: Config) -> Timing:
        option, _ = with_limits_for(option, dataset.splits["train"].records)  # crowded images cost more
        return measure(option, dataset, runtime, request.parts, processes, progress)

    machine = Machine(runtime.device.type == "cuda", processes, timer, lambda: budget.now() - request.started)
    choices = choose_recipe(config, dataset, machine, own_backbone=request.parts.backbone is not None)
    config, anchors = with_anchors_for(with_choices(config, choices), dataset.splits["train"].records)
    config, counts = with_counts(config, dataset)

    timing = machine.measure(config) if always_time or needs_timing(config, machine) else None
    late = choose_length(config, dataset, machine, timing) if timing else []
    config, choices = with_choices(config, late), choices + late
    notes = [_choices_text(choices), anchors, *counts, _recipe_text(config, dataset, runtime)]
    seconds = timing and machine.elapsed() + _run_seconds(config, dataset, timing)
    if timing and seconds:
        notes.append(_forecast_text(config, timing, seconds))
    return Fitted(config.model_copy(update={"auto": False}), choices, notes, timing, seconds)


def with_counts(config: Config, dataset: Dataset) -> tuple[Config, list[str]]:
    """Only training labels set these."""
    train, val = (dataset.splits[use].records for use in ("train", "val"))
    config, bags = with_bags_for(config, train)
    config, limits = with_limits_for(config, train)
    notes = [bags, limits]
    if (most := most_objects(val, config.input)) > config.detection.max_detections:
        notes.append(
            f"A validation image holds {most} objects, and detection.max_detections is "
            f"{config.detection.max_detections}, so some must be missed."
        )
    return config, notes


def _length(config: Config, dataset: Dataset) -> int:
    return config.train.steps or config.train.epochs * steps_per_epoch(
        dataset.splits["train"].records, config
    )


def _run_seconds(config: Config, dataset: Dataset, timing: Timing) -> float:
    steps, epoch_steps = _length(config, dataset), steps_per_epoch(dataset.splits["train"].records, config)
    every = config.epochs_per_validation(steps / epoch_steps)
    validations = 1 + ((steps - 1) // (every * epoch_steps) if every else 0)
    return steps * timing.step + validations * timing.scoring


def _choices_text(choices: list[Choice]) -> str:
    lines = [
        f"\n  {' '.join(each for each in choice.overrides if 'replans' not in each)}\n      {choice.reason}"
        for choice in choices
    ]
    return "".join(["Chosen for this data and machine. What you set yourself wins:", *lines]) if lines else ""


def _recipe_text(config: Config, dataset: Dataset, runtime: Runtime) -> str:
    shown, workers = config.input, loader_workers(config.data, runtime.device)
    size = f"on tiles of {shown.tile} px" if shown.tile else f"at a short side of {shown.short_side}"
    return (
        f"The plan: {config.model.backbone} {size}, {_length(config, dataset)} steps of "
        f"{config.train.batch_size} images, on {runtime}, with {workers} loader worker{'s' * (workers != 1)}."
    )


def _forecast_text(config: Config, timing: Timing, seconds: float) -> str:
    memory = f", and {timing.memory / 1e9:.1f} GB of memory" if timing.memory else ""
    text = (
        f"Expect {_duration(seconds)} in all ({timing.step:.2g} s per step, "
        f"{_duration(timing.scoring)} to score){memory}."
    )
    allowed = 60 * (config.train.minutes or 0)
    if allowed and timing.scoring > 0.9 * allowed:
        return f"{text} Scoring alone needs more than train.minutes: raise that, or name a smaller data.val."
    if allowed and seconds > 1.05 * allowed:
        return f"{text} The run will be shortened, to end within train.minutes."
    return text


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
