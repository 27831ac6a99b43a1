"""Opening trained weights or an exported file, ready to detect on this machine."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from frcnn.config import Config, as_overrides, override_config, with_settings
from frcnn.inference.engine import AnyEngine, Engine, ExportedEngine
from frcnn.inference.exported import ExportedModel, check_settings, fixed_size
from frcnn.inference.runtimes import usable_runtimes
from frcnn.inference.settings import default_tiling, limits_for_tiles, resolve_config
from frcnn.models.parts import Parts, as_parts
from frcnn.structures.instances import Instances
from frcnn.utils.errors import UserError, did_you_mean
from frcnn.utils.runtime import Runtime, choose_runtime
from frcnn.weights.exported import is_onnx, read_export
from frcnn.weights.file import load_model, read_weights
from frcnn.weights.metadata import WeightsInfo
from frcnn.weights.run_folder import RunFolder, find_weights

log = logging.getLogger(__name__)
SomeEngine = TypeVar("SomeEngine", bound=AnyEngine, covariant=True)
DEFAULT_THRESHOLD = 0.5  # the lowest score of a confident detection, for weights that record no threshold
# These keys of the network's sections may differ from their values in training.
FREE_KEYS = {"norm_eps", "cascade_min_score", "samples", "loss_weight"}


class Opened(NamedTuple, Generic[SomeEngine]):
    """A model that is ready to run, with its file and what that file records."""

    weights: Path
    info: WeightsInfo
    engine: SomeEngine

    @property
    def threshold(self) -> float:
        """The score threshold with the best F1 in the run's last validation, or 0.5 if none is recorded."""
        return DEFAULT_THRESHOLD if self.info.threshold is None else self.info.threshold

    @property
    def confident_scores(self) -> np.ndarray:
        """For each class, its value in `detection.class_thresholds` if it has one, or else `threshold`."""
        return self._class_thresholds(default=self.threshold)

    def apply_class_thresholds(self, detections: Instances, default: float = 0) -> Instances:
        """Return the detections that reach their class's threshold, or `default` for a class without one."""
        return detections[detections.scores >= self._class_thresholds(default)[detections.labels]]

    def describe_threshold(self, given: float | None = None) -> str:
        """Return a phrase that says which scores count as confident. `given` is a threshold from the user."""
        phrase = f"a score of at least {self.threshold if given is None else given:.3g}"
        if given is None and self.info.threshold is None:
            phrase += " (the run records no best threshold)"
        elif given is None:
            phrase += " (the run's best threshold by F1)"
        has_own = self.engine.config.detection.class_thresholds
        return f"{phrase}, unless their class has its own threshold" if has_own else phrase

    def _class_thresholds(self, default: float) -> np.ndarray:
        given = self.engine.config.detection.class_thresholds or {}
        if isinstance(given, str):  # "best"
            return np.array(self.info.class_thresholds)
        return np.array([given.get(name, default) for name in self.info.classes])


def open_model(
    path: Path | None, overrides: Sequence[str], parts: Parts | None = None, min_score: float | None = None
) -> Opened[AnyEngine]:
    """Open an exported .onnx file, or anything that `open_weights` opens.

    If `min_score` is below `detection.score_threshold`, that threshold is lowered to it.
    """
    if path and is_onnx(path):
        return _open_export(find_weights(path), overrides, min_score)
    opened = open_weights(path, overrides, parts, min_score)
    if (runtime := opened.engine.config.runtime) != opened.info.config.runtime:
        raise UserError(
            f"runtime={runtime} applies only to an exported file. Write one with frcnn export, and give that "
            "file instead of the run."
        )
    return opened


def open_weights(
    path: Path | None, overrides: Sequence[str], parts: Parts | None = None, min_score: float | None = None
) -> Opened[Engine]:
    """Open a run folder or a weights file in PyTorch. A `path` of None means the newest run."""
    weights = find_weights(path)
    run, (info, tensors) = RunFolder(weights.parent), read_weights(weights)
    as_parts(parts).require(info.parts, weights)
    log.info(
        "Using %s%s", "the newest run, " * (path is None), run.path if weights == run.weights else weights
    )
    if info.step < info.total_steps:
        log.warning(
            "These weights are from step %d of %d, so their training is unfinished.",
            info.step,
            info.total_steps,
        )
    if info.picked:
        log.debug(
            "These weights were selected by their validation score, so scores on those images are optimistic."
        )
    config, raised = resolve_config(info.config, overrides, default_tiling(info, overrides))
    config = _down_to(config, min_score)
    if raised:
        log.debug(
            "A tile is larger than a training image, so these were raised: %s", " ".join(as_overrides(raised))
        )
    _check_overrides(info.config, config)
    _check_class_thresholds(config, info, weights)
    runtime = choose_runtime(config)
    model = load_model(tensors, config, len(info.classes), parts).to(runtime.device)
    return Opened(weights, info, Engine(model, config, runtime))


def _open_export(file: Path, overrides: Sequence[str], min_score: float | None) -> Opened[ExportedEngine]:
    info, graph, precision = read_export(file)
    config = _down_to(override_config(info.config, overrides), min_score)
    check_settings(info.config, config, fixed_size(graph) is not None, file)
    config = with_settings(config, default_tiling(info, overrides))
    _check_class_thresholds(config, info, file)
    model = ExportedModel(graph, config, usable_runtimes(config.runtime)[0])
    log.info("Using %s, in %s with %s on the CPU", file, precision, model.runtime)
    if raised := limits_for_tiles(info.config, config):
        log.warning(
            "The file's limits on detections suit images smaller than these tiles, so a crowded tile may "
            "lose objects. To avoid that, export again with: %s",
            " ".join(as_overrides(raised)),
        )
    return Opened(file, info, ExportedEngine(model, config, Runtime(torch.device("cpu"), precision)))


def _down_to(config: Config, min_score: float | None) -> Config:
    if min_score is None or min_score >= config.detection.score_threshold:
        return config
    return with_settings(config, {"detection.score_threshold": min_score})


def _check_overrides(trained: Config, config: Config) -> None:
    """Warn about overrides that have no effect or do not suit the weights, and refuse impossible ones."""
    if config.task != trained.task:
        raise UserError(
            f"These weights were trained with task={trained.task}, which cannot be changed afterwards. "
            f"Remove that override, or train a new run with task={config.task} and train.init_from."
        )
    if ignored := config.ignored_keys(trained):
        log.warning("These settings have no effect on %s: %s", config.kind_of_model, ", ".join(ignored))
    for section in ("model", "anchors", "roi_head", "mask_head"):
        now, then = (getattr(each, section).model_dump(exclude=FREE_KEYS) for each in (config, trained))
        if now != then:
            log.warning("The weights were trained with other '%s' settings, so expect low scores.", section)
    if config.anchor_delta_weights != trained.anchor_delta_weights:
        raise UserError(
            "anchor_target.matching cannot be changed after training, because it sets how boxes are encoded. "
            "Remove that override, or train again with it."
        )


def _check_class_thresholds(config: Config, info: WeightsInfo, weights: Path) -> None:
    given = config.detection.class_thresholds or {}
    if isinstance(given, str):
        if info.class_thresholds is None:
            raise UserError(
                f"detection.class_thresholds=best: {weights} records no thresholds. "
                "Run `frcnn explain` to find them, and copy the setting from its report."
            )
    elif unknown := [name for name in given if name not in info.classes]:
        hint = did_you_mean(unknown[0], info.classes) or f" Its classes are {', '.join(info.classes)}."
        raise UserError(f"detection.class_thresholds: the model has no class '{unknown[0]}'.{hint}")
