"""Keeping the weights that validate best, and stopping when no better ones come."""

import json
import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

from frcnn.data.splits.history import History
from frcnn.data.splits.signatures import sign
from frcnn.training.callbacks.events import Event
from frcnn.training.job import Job
from frcnn.utils.atomic import write_atomically
from frcnn.weights.file import save_weights

log = logging.getLogger(__name__)


class BestWeights:
    """Its state is best.json, so a resumed run goes on from it."""

    def __init__(self, job: Job, thresholds: Callable[[], dict[str, Any]]) -> None:
        """`thresholds` gives the latest validation's best by F1, as fields of `WeightsInfo`."""
        self.thresholds = thresholds
        self.job, file = job, job.run.best_scores
        self.state: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {"validations": []}

    def on_validation(self, event: Event) -> None:
        scores = {"step": event.step, "ap": event.metrics["ap"], "ap50": event.metrics["ap50"]}
        others = [each for each in self.state["validations"] if each["step"] != event.step]
        best = self.state.get("best")
        if best is None or best["step"] == event.step or (scores["ap"] or 0) > (best["ap"] or 0):
            best = scores
            self._save(picked=bool(others) or event.step < event.total_steps)
        self.state = {"best": best, "picked_on": event.metrics["split"], "validations": [*others, scores]}
        write_atomically(self.job.run.best_scores, json.dumps(self.state, indent=2))

        waited = sum(best["step"] < each["step"] <= event.step for each in self.state["validations"])
        patience = self.job.trainer.config.train.patience
        if patience and waited >= patience and event.step < event.total_steps:
            log.info("Stopping early, as AP has not risen since step %d (train.patience).", best["step"])
            event.stop()

    def _save(self, picked: bool) -> None:
        """The only weights that a run ever scored were not picked."""
        info = self.job.weights_info()._replace(**self.thresholds())
        if picked:
            info = info._replace(history=self._history, picked_on=self.job.dataset.splits["val"].name)
        save_weights(
            self.job.run.best_weights, self.job.trainer.exported, info._replace(total_steps=info.step)
        )

    @cached_property
    def _history(self) -> History:
        """The images that pick weights count as trained on."""
        return self.job.history.extended(sign(self.job.dataset.splits["val"].records))
