"""The model that is being explained."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from frcnn.config import Config
from frcnn.data.records import Record
from frcnn.evaluation.bootstrap import Scored
from frcnn.inference.engine import Engine, detection_limit
from frcnn.inference.settings import resolve_config
from frcnn.models.parts import Parts
from frcnn.structures.instances import Instances
from frcnn.weights.file import load_model

Changes = dict[str, Any]  # values by dotted key


class ExplainedModel(NamedTuple):
    """A model with all that is needed to rebuild it with other settings."""

    engine: Engine
    trained: Config  # the config that was saved with the weights
    overrides: Sequence[str]  # the settings that the user gave to `explain`
    parts: Parts
    num_classes: int  # in the dataset, which may have more classes than the model

    def config_with(self, changes: Changes) -> Config:
        """Return the config that `frcnn eval` would run with, given the user's overrides and `changes`."""
        size = self.engine.config.input  # the zoom of its tiles may have been chosen from the data
        tiling = {"input.tile": size.tile, "input.tile_zoom": size.tile_zoom}
        return resolve_config(self.trained, self.overrides, tiling | changes)[0]

    def engine_with(self, changes: Changes) -> Engine:
        """Return an engine with the same weights and the changed settings."""
        model, runtime, config = self.engine.model, self.engine.runtime, self.config_with(changes)
        rebuilt = load_model(model.state_dict(), config, model.num_classes, self.parts)
        return Engine(rebuilt.to(runtime.device), config, runtime)

    def scored(self, records: Sequence[Record], results: Sequence[Instances], config: Config) -> Scored:
        """Return the AP of detections that were made with `config`, ready to be compared with another AP."""
        return Scored(records, results, self.num_classes, detection_limit(records, config))
