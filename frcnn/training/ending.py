"""The summary at the end of a run: its scores, its weights, and what to do next."""

import json
import logging
from pathlib import Path

from frcnn.config import Config
from frcnn.evaluation.metrics import leading
from frcnn.evaluation.summary import ap_text, log_scores
from frcnn.training.fine_tuning import log_fine_tuning_result
from frcnn.training.optimizer import peak_lr
from frcnn.utils.shell import command_line
from frcnn.weights.file import read_info
from frcnn.weights.run_folder import RunFolder

log = logging.getLogger(__name__)
MIN_USEFUL_AP50 = 0.05
FEW_STEPS = 300  # If a shorter run learnt nothing, its length is the likely cause.
NOISE_AP = 0.01  # Two runs with different seeds differ by about this much.
# The range in which learning rates usually work. For SGD, the upper end grows with batches above 16.
USUAL_SGD_RATES, USUAL_ADAPTIVE_RATES = (1e-4, 0.04), (1e-5, 0.004)


def log_ending(run: RunFolder, config: Config, dataset_format: str, from_python: bool) -> None:
    """Log a finished run's scores and weights, and then the commands to try next.

    A run that learnt nothing, or that became worse by fine-tuning, gets a warning instead of commands.
    `from_python` says that the caller passed their own data, transform or parts. No command can do that, so
    none is suggested.
    """
    metrics = json.loads(run.metrics.read_bytes())
    log_scores(metrics, dataset_format)
    if "images_in_split" in metrics:
        command = (
            "pass this run to frcnn.evaluate"
            if from_python
            else f"run: {command_line(['frcnn', 'eval', run.path])}"
        )
        log.info(
            "To keep within train.minutes, only a random %d of the %d validation images were scored. "
            "To score them all, %s",
            *(metrics["images"], metrics["images_in_split"], command),
        )
    log.info("The final weights are in %s.", run.weights)
    if run.best_scores.exists():
        state = json.loads(run.best_scores.read_bytes())
        if state["best"]["step"] != state["validations"][-1]["step"] and state["best"]["ap"]:
            log.info(
                "The weights of step %d scored best (%s), and are in %s. They were selected on the same "
                "images, so that score is optimistic.",
                state["best"]["step"],
                ap_text(state["best"]),
                run.best_weights,
            )

    gain, ap50 = log_fine_tuning_result(run), leading(metrics)["ap50"]
    if ap50 is not None and ap50 < MIN_USEFUL_AP50:
        cause = likely_cause(config, read_info(run.weights).step)
        log.warning("The model learnt almost nothing, so its final weights are of no use. %s", cause)
    elif gain is not None and gain < -NOISE_AP:
        log.warning(
            "Fine-tuning made the model worse on these images, so the earlier weights in %s are still the "
            "better ones. Train for longer, or with a lower train.lr.",
            config.train.init_from,
        )
    elif not from_python:
        log.info("%s", _next_commands(run.path))


def likely_cause(config: Config, steps: int) -> str:
    """Return the most likely reason why a run of `steps` steps learnt nothing, and what to do about it."""
    train, lr = config.train, peak_lr(config.train)
    lowest, highest = USUAL_ADAPTIVE_RATES
    if train.optimizer == "sgd":
        lowest, highest = USUAL_SGD_RATES[0], USUAL_SGD_RATES[1] * max(1, train.batch_size / 16)
    if not lowest <= lr <= highest:
        return (
            f"The likely cause is the learning rate: train.lr={lr:g} is too "
            f"{'high' if lr > highest else 'low'} for {train.optimizer}. Train again without train.lr."
        )
    if steps < FEW_STEPS:
        return (
            f"The likely cause is that the run was too short: it ended after step {steps}, and a model "
            "usually needs a few hundred steps. Raise train.minutes, train.epochs or train.steps."
        )
    if not config.model.pretrained and not train.init_from:
        return "The likely cause is that the backbone was not pretrained. Train with model.pretrained=true."
    return (
        "The likely cause is that the labels do not match the images, or that the objects are too small at "
        "this input size. `frcnn check` draws the labels, and `frcnn explain` shows where objects are missed."
    )


def _next_commands(folder: Path) -> str:
    commands = {
        command_line(["frcnn", "predict", folder, "IMAGES"]): "detect objects in your own images",
        command_line(["frcnn", "explain", folder]): "see what the model misses, and why",
        command_line(["frcnn", "export", folder]): "write the model as ONNX",
        command_line(["frcnn", "train", folder, "train.minutes=60"]): "train the model for longer",
    }
    width = max(map(len, commands))
    return "\n".join(["Next:", *(f"  {command:{width}}  # {use}" for command, use in commands.items())])
