"""Recording the network's candidate detections, to try other detection settings without the network."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from frcnn.config import Config
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import Record
from frcnn.inference.engine import Engine, inference_specs, results_by_image, to_results
from frcnn.models.build_stages import build_detection_layer
from frcnn.models.faster_rcnn import FasterRCNN
from frcnn.ops.top_k import top_k
from frcnn.structures.instances import Instances
from frcnn.structures.padded import PaddedInstances

MAX_CANDIDATES = 10_000  # the most that are recorded for one image or tile, by score


class Recording:
    """A copy of an engine that records what enters its detection layer.

    Run `recording.engine` over `records` exactly once, and then call `replay` any number of times.
    """

    def __init__(self, engine: Engine, records: Sequence[Record]) -> None:
        model: Any = copy(engine.model)  # a shallow copy, which shares the weights but gets its own stages
        self.engine, self.records, self._model = engine._replace(model=model), records, engine.model
        self.is_whole = True  # True if all candidates were recorded, so that a replay equals a real pass
        self._batches: list[tuple[PaddedInstances, Tensor, Tensor]] = []
        self._objectness = torch.ones(1, 1)
        vars(model)["detection_layer"] = self._detect
        if isinstance(model, FasterRCNN):
            vars(model)["proposal_layer"] = self._propose

    def replay(self, config: Config) -> list[Instances]:
        """Return the detections under `config`, which may differ from the engine's only in `detection`."""
        recorded, runtime = self.engine.config, self.engine.runtime
        old, new = recorded.detection.objectness_weight, config.detection.objectness_weight
        layer = build_detection_layer(config)
        found: list[tuple[TransformedSample, Instances]] = []
        specs = inference_specs(inference_samples(self.records, config.input), config, runtime)
        for spec, (candidates, objectness, sizes) in zip(specs, self._batches, strict=True):
            if new != old:
                probabilities = (candidates.scores.double() / objectness**old) ** (1 / (1 - old))
                candidates = candidates.replace(scores=probabilities.float() ** (1 - new) * objectness**new)
            on_device = candidates.map(lambda tensor: tensor.to(runtime.device))
            found += to_results(spec, layer(on_device, sizes).detections)
        results = results_by_image(found, config)
        return [results[record.id] for record in self.records]

    def _propose(self, *args: Any, **options: Any) -> Any:
        assert isinstance(self._model, FasterRCNN)
        proposals = self._model.proposal_layer(*args, **options)
        self._objectness = proposals.objectness
        return proposals

    def _detect(self, candidates: PaddedInstances, sizes: Tensor) -> Any:
        scores = candidates.scores
        self.is_whole &= scores.shape[1] <= MAX_CANDIDATES
        index = top_k(scores, candidates.valid, MAX_CANDIDATES)[0].sort(dim=1).values  # ties keep their order
        objectness = self._objectness.to(scores.device).expand(len(scores), -1)
        per_proposal = max(1, scores.shape[1] // objectness.shape[1])
        objectness = objectness.gather(1, (index // per_proposal).clamp(max=objectness.shape[1] - 1))
        self._batches.append((candidates.take(index).map(Tensor.cpu), objectness.cpu(), sizes))
        return self._model.detection_layer(candidates, sizes)
