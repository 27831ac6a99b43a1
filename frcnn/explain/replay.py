"""Recording the network's candidate detections, to try other detection settings without the network."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from torch import Tensor

from frcnn.config import Config
from frcnn.data.loader.transforms import TransformedSample, inference_samples
from frcnn.data.records import Record
from frcnn.explain.subject import Changes
from frcnn.inference.engine import Engine, inference_specs, results_by_image, to_results
from frcnn.models.build_stages import build_detection_layer
from frcnn.ops.top_k import top_k
from frcnn.structures.instances import Instances
from frcnn.structures.padded import PaddedInstances

MAX_CANDIDATES = 10_000  # the most that are recorded for one image or tile, by score


class Recording:
    """A copy of an engine that records what enters its detection layer.

    Run `recording.engine` over `records` exactly once, and then call `replay` any number of times. A replay
    cannot run a branch of the RoI head, such as the masks', because branches follow the detection layer.
    """

    def __init__(self, engine: Engine, records: Sequence[Record]) -> None:
        model: Any = copy(engine.model)  # a shallow copy, which shares the weights but gets its own stages
        self.engine, self.records, self._model = engine._replace(model=model), records, engine.model
        self.is_whole = True  # True if all candidates were recorded, so that a replay equals a real pass
        self._batches: list[tuple[PaddedInstances, Tensor]] = []
        vars(model)["detection_layer"] = self._detect

    @staticmethod
    def can_replay(changes: Changes) -> bool:
        """Return whether the changes affect only the detection layer. The objectness is applied earlier."""
        return (
            all(key.startswith("detection.") for key in changes)
            and "detection.objectness_weight" not in changes
        )

    def replay(self, config: Config) -> list[Instances]:
        """Return the detections under `config`, which may differ from the engine's as `can_replay` allows."""
        layer, runtime = build_detection_layer(config), self.engine.runtime
        found: list[tuple[TransformedSample, Instances]] = []
        specs = inference_specs(inference_samples(self.records, config.input), config, runtime)
        for spec, (candidates, sizes) in zip(specs, self._batches, strict=True):
            on_device = candidates.map(lambda tensor: tensor.to(runtime.device))
            found += to_results(spec, layer(on_device, sizes).detections)
        results = results_by_image(found, config)
        return [results[record.id] for record in self.records]

    def _detect(self, candidates: PaddedInstances, sizes: Tensor) -> Any:
        kept = candidates
        if candidates.scores.shape[1] > MAX_CANDIDATES:
            index = top_k(candidates.scores, candidates.valid, MAX_CANDIDATES)[0]
            kept, self.is_whole = candidates.take(index.sort(dim=1).values), False  # ties keep their order
        self._batches.append((kept.map(Tensor.cpu), sizes))
        return self._model.detection_layer(candidates, sizes)
