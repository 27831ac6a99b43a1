"""Opening trained weights on this machine."""

import logging
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from frcnn.config import Config, override_config
from frcnn.inference.engine import AnyEngine, Engine, ExportedEngine
from frcnn.inference.exported import ExportedModel, check_settings, fixed_size
from frcnn.inference.runtimes import usable_runtimes
from frcnn.models.parts import Parts, as_parts
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError, did_you_mean
from frcnn.utils.runtime import Runtime, choose_runtime
from frcnn.weights.exported import is_onnx, read_export
from frcnn.weights.file import WeightsInfo, load_model, read_weights
from frcnn.weights.run_folder import RunFolder, find_weights

log = logging.getLogger(__name__)
SomeEngine = TypeVar("SomeEngine", bound=AnyEngine, covariant=True)
# Past these, NMS and the head grow too slow.
LIMIT_CEILINGS = {
    "proposal.pre_nms_test": 24000,
    "proposal.post_nms_test": 8000,
    "detection.max_detections": 8000,
}


class Opened(NamedTuple, Generic[SomeEngine]):
    weights: Path
    info: WeightsInfo
    engine: SomeEngine

    @property
    def class_thresholds(self) -> np.ndarray:
        """For each class, from `detection.class_thresholds`. NaN where it has none."""
        given = self.engine.config.detection.class_thresholds or {}
        if isinstance(given, str):
            return np.array(self.info.class_thresholds)
        return np.array([given.get(name, np.nan) for name in self.info.classes])

    def kept(self, result: Instances, otherwise: float = 0) -> Instances:
        """The detections that reach their class's threshold or, where it has none, `otherwise`."""
        return result[result.scores >= np.nan_to_num(self.class_thresholds, nan=otherwise)[result.labels]]


def open_model(path: Path | None, overrides: Sequence[str], parts: Parts | None = None) -> Opened[AnyEngine]:
    """As `open_weights`, or an exported file."""
    if path and is_onnx(path):
        return _open_export(find_weights(path), overrides)
    opened = open_weights(path, overrides, parts)
    if (runtime := opened.engine.config.runtime) != opened.info.config.runtime:
        raise UserError(
            f"runtime={runtime} is for an exported file. Write one with frcnn export, and name it."
        )
    return opened


def _open_export(file: Path, overrides: Sequence[str]) -> Opened[ExportedEngine]:
    info, graph, precision = read_export(file)
    config = override_config(info.config, overrides)
    check_settings(info.config, config, fixed_size(graph) is not None, file)
    _check_class_thresholds(config, info, file)
    model = ExportedModel(graph, config, usable_runtimes(config.runtime)[0])
    log.info("Using %s, in %s with %s on the CPU", file, precision, model.runtime)
    if raised := _limits_for_tiles(info.config, config):
        log.warning(
            "The limits are those of a smaller image. For this tile, export with %s", " ".join(raised)
        )
    return Opened(file, info, ExportedEngine(model, config, Runtime(torch.device("cpu"), precision)))


def open_weights(path: Path | None, overrides: Sequence[str], parts: Parts | None = None) -> Opened[Engine]:
    """`path` is a run folder, a weights file, or None for the newest run."""
    weights = find_weights(path)
    run, (info, tensors) = RunFolder(weights.parent), read_weights(weights)
    as_parts(parts).require(info.parts, weights)
    log.info(
        "Using %s%s", "the newest run, " * (path is None), run.path if weights == run.weights else weights
    )
    if info.step < info.total_steps:
        log.warning(
            "Its training is unfinished: these weights are from step %d of %d.", info.step, info.total_steps
        )
    if info.picked_on:
        log.info(
            "These weights were picked by their score on '%s', so its images count as trained on.",
            info.picked_on,
        )
    config, raised = resolve_config(info.config, overrides)
    if raised:
        log.info("Raised the limits with the tiles' area: %s", ", ".join(raised))
    if ignored := config.ignored_keys(info.config):
        log.warning(
            "%s with %s matching has no use for %s, which will change nothing.",
            config.model.detector,
            config.anchor_target.matching,
            ", ".join(ignored),
        )
    for section in ("model", "anchors", "roi_head"):
        now, then = (
            getattr(each, section).model_dump(exclude={"norm_eps"}) for each in (config, info.config)
        )
        if now != then:
            log.warning("The weights came with other '%s' settings, so expect low scores.", section)
    if config.anchor_delta_weights != info.config.anchor_delta_weights:
        raise UserError("The matching is part of the weights. Remove that override, or train again with it.")
    _check_class_thresholds(config, info, weights)
    runtime = choose_runtime(config)
    return Opened(
        weights,
        info,
        Engine(load_model(tensors, config, len(info.classes), parts).to(runtime.device), config, runtime),
    )


def _check_class_thresholds(config: Config, info: WeightsInfo, weights: Path) -> None:
    given = config.detection.class_thresholds or {}
    if isinstance(given, str):
        if info.class_thresholds is None:
            raise UserError(
                f"detection.class_thresholds=best: {weights} records no thresholds. "
                "`frcnn explain` finds them, and its report has the setting to copy."
            )
    elif unknown := [name for name in given if name not in info.classes]:
        hint = did_you_mean(unknown[0], info.classes) or f" It has {', '.join(info.classes)}."
        raise UserError(f"detection.class_thresholds: the model has no class '{unknown[0]}'.{hint}")


def resolve_config(trained: Config, overrides: Sequence[str]) -> tuple[Config, list[str]]:
    """What weights are run with, and the limits that were raised for that."""
    config = override_config(_on_any_machine(trained), overrides)
    raised = _limits_for_tiles(trained, config)
    return (override_config(config, [*raised, *overrides]) if raised else config), raised


def _limits_for_tiles(trained: Config, now: Config) -> list[str]:
    """A tile that is larger than what the model was trained on holds more objects."""
    growth = (now.input.usual_side / trained.input.usual_side) ** 2 if now.input.tile else 1
    raised = []
    for key, ceiling in LIMIT_CEILINGS.items():
        before = attrgetter(key)(trained)
        if attrgetter(key)(now) == before < (wanted := min(round(before * growth), ceiling)):
            raised.append(f"{key}={wanted}")
    return raised


def _on_any_machine(config: Config) -> Config:
    """A run that named its GPU still opens where there is none, and gives the same boxes on every machine."""
    anywhere = ["device=auto"] * config.device.startswith(("cuda", "mps"))
    return override_config(config, [*anywhere, "precision=fp32"])
