"""Telling the user what a new run will do."""

import logging
from typing import Any

from frcnn.autoconfig.choices import Choice
from frcnn.autoconfig.fitting import RunPlan
from frcnn.config import as_overrides
from frcnn.data.loader.batches import loader_workers
from frcnn.utils.runtime import Runtime

log = logging.getLogger(__name__)


def report_plan(plan: RunPlan, runtime: Runtime, dry_run: bool = False) -> None:
    """Log the plan in a few lines. The reasons are logged at the debug level, unless this is a dry run."""
    details = logging.INFO if dry_run else logging.DEBUG
    if plan.choices:
        lines = "".join(f"\n  {_as_typed(choice)}\n      {choice.reason}" for choice in plan.choices)
        log.log(details, "These settings were chosen automatically. You can override any of them:%s", lines)
    if plan.anchors_note:
        log.log(details, "%s", plan.anchors_note)
    log.log(details, "Loader workers: %d.", loader_workers(plan.config.data, runtime.device))
    if plan.timing:
        step, scoring = plan.timing.step, _duration(plan.timing.scoring)
        log.log(details, "A step takes %.2g s, and one scoring takes %s.", step, scoring)

    config = plan.config
    size = (
        f"tiles of {config.input.tile}" if config.input.tile else f"a short side of {config.input.short_side}"
    )
    log.info(
        "Model: %s, with %s px. The small objects are about %.0f px across at this size.",
        config.model.backbone,
        size,
        plan.small_side,
    )
    log.info(
        "Schedule: %d steps with a batch size of %d (%.1f epochs), on %s.",
        plan.steps,
        config.train.batch_size,
        plan.steps / plan.epoch_steps,
        runtime,
    )
    if plan.timing and plan.seconds:
        memory = f", and {plan.timing.memory / 1e9:.1f} GB of memory" if plan.timing.memory else ""
        log.info("Expect about %s in all%s.", _duration(plan.seconds), memory)
    if plan.scored_share < 1:
        log.info(
            "To keep within train.minutes, the run will score a random subset of the validation images, "
            "probably about %.0f%% of them. To have all scored, add eval.time_share=null.",
            max(1, 100 * plan.scored_share),
        )
    if plan.full_length_seconds:
        log.info(
            "The time limit shortens this run. With this model and input size, the full schedule would take "
            "%s. To give the run more time, set train.minutes.",
            _duration(plan.full_length_seconds),
        )
    for warning in plan.warnings:
        log.warning("%s", warning)
    if plan.choices and not dry_run:
        log.info("train.log lists each automatic setting with its reason.")


def plan_figures(plan: RunPlan, runtime: Runtime) -> dict[str, Any]:
    """Return the plan in the form that `--dry-run --json` writes."""
    timing = plan.timing
    return {
        "choices": [
            {"overrides": as_overrides(choice.settings), "reason": choice.reason} for choice in plan.choices
        ],
        "steps": plan.steps,
        "minutes": plan.seconds and plan.seconds / 60,
        "seconds_per_step": timing and timing.step,
        "scoring_seconds": timing and timing.scoring,
        "memory_bytes": timing and (timing.memory or None),
        "device": runtime.device.type,
        "precision": runtime.precision,
        "workers": loader_workers(plan.config.data, runtime.device),
        "config": plan.config.model_dump(mode="json"),
    }


def _as_typed(choice: Choice) -> str:
    """Return the choice as a user would type it. `train.replans` is bookkeeping, and is left out."""
    return " ".join(as_overrides({k: value for k, value in choice.settings.items() if k != "train.replans"}))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
