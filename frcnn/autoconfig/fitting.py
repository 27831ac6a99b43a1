"""Fitting a new run's config to its data and its machine."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from frcnn.anchors.fit import fit_anchors
from frcnn.anchors.recall import anchor_recall
from frcnn.autoconfig.choices import Choice, length_is_stated, settings_of, with_choices
from frcnn.autoconfig.input_size import TOO_SMALL, DataSizes
from frcnn.autoconfig.limits import count_choices, detection_limit_warning
from frcnn.autoconfig.planning import (
    Machine,
    Timing,
    choose_recipe,
    choose_schedule,
    full_length_images,
    needs_timing,
    seconds_per_step,
)
from frcnn.autoconfig.scoring_time import fixed_scorings, scored_share
from frcnn.config import Config
from frcnn.data.loader.batch_sampler import images_per_epoch, steps_per_epoch
from frcnn.data.loader.box_sets import training_box_set
from frcnn.data.records import Dataset, Record

POOR_RECALL = 0.8


class RunPlan(NamedTuple):
    """The final config of a new run, with what was chosen and what to expect."""

    config: Config
    choices: list[Choice]
    anchors_note: str
    warnings: list[str]
    steps: int
    epoch_steps: int
    small_side: float  # the small objects' shorter side, in the network's pixels
    timing: Timing | None  # None if the machine was not timed
    scored_share: float  # the share of the validation split that the run is expected to score
    seconds: float | None  # the expected duration of the whole command
    full_length_seconds: float | None  # the duration of a full-length run, if the time limit cut this one

    def record(self) -> dict[str, Any]:
        """Return the entry of run.json that lets a resumed run keep to its budget without a new timing."""
        train = self.config.train
        most = None if train.length_is_from_budget else self.steps
        return {"budget": {"timing": self.timing, "most": most} if train.minutes else None}


def fit_config(
    given: Config, dataset: Dataset, machine: Machine, own_backbone: bool = False, always_time: bool = False
) -> RunPlan:
    """Choose every automatic setting of a new run. Each stage depends on the stages before it.

    `own_backbone` says that the caller passed a backbone, so no model size is chosen. With `always_time`,
    the machine is timed even if no setting depends on its speed.
    """
    records, val = dataset.splits["train"].records, dataset.splits["val"].records
    sizes = DataSizes.of(records, given)

    recipe = choose_recipe(given, dataset, sizes, machine, own_backbone)
    config, anchors_note = _with_anchors_for(with_choices(given, recipe), records)
    counts = count_choices(config, records)
    config = with_choices(config, counts)

    epoch_steps = steps_per_epoch(records, config)
    timing = machine.measure(config) if always_time or needs_timing(config, machine) else None
    share = 1.0
    if timing:
        share = scored_share(config, timing.scoring, images_per_epoch(val, config.input))
        timing = timing._replace(scoring=share * timing.scoring)
    schedule = choose_schedule(config, epoch_steps, machine, timing) if timing else []
    config = with_choices(config, schedule).model_copy(update={"auto": False})
    steps = config.train.steps or config.train.epochs * epoch_steps

    small_side = sizes.small_side(sizes.at_input(config.input)[0])
    warnings = [
        "" if given.anchors.auto else _recall_warning(config, records),
        detection_limit_warning(config, [*records, *val]),
    ]
    # If the input size was chosen here, a larger one has been considered and rejected already.
    if not any(key.startswith("input.") for key in settings_of(recipe)):
        warnings.append(_input_size_warning(config, sizes, small_side))

    seconds = full_length_seconds = None
    if timing:
        interval = config.epochs_per_validation(steps / epoch_steps) * epoch_steps
        validations = fixed_scorings(config) + ((steps - 1) // interval if interval else 0)
        seconds = machine.elapsed() + steps * timing.step + validations * timing.scoring
        if "train.steps" in settings_of(schedule) and not length_is_stated(given):
            batch = config.train.batch_size
            full_steps = math.ceil(full_length_images(given, epoch_steps * batch) / batch)
            if steps < 0.9 * full_steps:
                full_length_seconds = seconds + (full_steps - steps) * seconds_per_step(timing, interval)
        warnings.append(_budget_warning(config, timing, seconds))

    return RunPlan(
        config=config,
        choices=recipe + counts + schedule,
        anchors_note=anchors_note,
        warnings=[warning for warning in warnings if warning],
        steps=steps,
        epoch_steps=epoch_steps,
        small_side=small_side,
        timing=timing,
        scored_share=share,
        seconds=seconds,
        full_length_seconds=full_length_seconds,
    )


def _with_anchors_for(config: Config, records: Sequence[Record]) -> tuple[Config, str]:
    """Return the config with fitted anchors in place of `anchors: auto`, and a note on their recall."""
    if not config.anchors.auto:
        return config, ""
    anchors, before, after, changed = fit_anchors(training_box_set(records, config), config)
    if changed:
        shapes = sum(map(len, anchors.level_shapes()))
        note = (
            f"Fitted {shapes} anchor shapes on strides {list(anchors.strides)}. "
            f"Anchor recall went from {before.reach50:.0%} to {after.reach50:.0%} at IoU 0.5, "
            f"and from {before.reach70:.0%} to {after.reach70:.0%} at IoU 0.7."
        )
    else:
        note = (
            f"Kept the config's anchors, which have a recall of {before.reach50:.0%} at IoU 0.5. "
            "Fitted anchors were no better."
        )
    return config.model_copy(update={"anchors": anchors}), note


def _recall_warning(config: Config, records: Sequence[Record]) -> str:
    recall = anchor_recall(training_box_set(records, config), config.anchors).reach50
    if recall >= POOR_RECALL:
        return ""
    return (
        f"Anchor recall is only {recall:.0%} at IoU 0.5. Add anchors=auto to fit the anchors to the objects, "
        "or run `frcnn anchors` for details."
    )


def _input_size_warning(config: Config, sizes: DataSizes, small_side: float) -> str:
    tile, warnings = config.input.tile, []
    if small_side < TOO_SMALL and not config.train.init_from:  # Trained weights should keep their size.
        key = "input.tile_zoom" if tile else "input.short_side"
        warnings.append(f"Objects this small are often missed. If time allows, raise {key}.")
    if tile and (share := float((sizes.objects[:, 1] > tile).mean())):
        warnings.append(
            f"{max(share, 0.01):.0%} of the objects are longer than a tile, "
            "so the model never sees them whole. Raise input.tile."
        )
    return " ".join(warnings)


def _budget_warning(config: Config, timing: Timing, seconds: float) -> str:
    allowed = 60 * (config.train.minutes or math.inf)
    if timing.scoring > 0.9 * allowed:
        return "Scoring alone takes about all of train.minutes. Raise it, or give a smaller data.val."
    if seconds > 1.05 * allowed:
        return "The run will be shortened, so that it ends within train.minutes."
    return ""
