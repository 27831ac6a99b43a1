"""Keeps the weights that validate best by the task's own AP, and stops the run when that AP stops rising."""

import json
import logging
from collections.abc import Callable
from typing import Any

from frcnn.evaluation.metrics import ap_name, leading, main_scores
from frcnn.training.callbacks.events import Event
from frcnn.training.job import Job
from frcnn.utils.atomic import write_atomically
from frcnn.weights.file import save_weights

log = logging.getLogger(__name__)


class BestWeights:
    """The callback that writes best.safetensors. It keeps its state in best.json, for a resumed run."""

    def __init__(self, job: Job, thresholds: Callable[[], dict[str, Any]]) -> None:
        """`thresholds` returns the best-F1 thresholds of the latest validation, as `WeightsInfo` fields."""
        self.thresholds = thresholds
        self.job, file = job, job.run.best_scores
        self.state: dict[str, Any] = json.loads(file.read_bytes()) if file.exists() else {"validations": []}

    def on_validation(self, event: Event) -> None:
        scores = {"step": event.step, **main_scores(event.metrics)}
        others = [each for each in self.state["validations"] if each["step"] != event.step]
        best = self.state.get("best")
        if (
            best is None
            or best["step"] == event.step
            or (leading(scores)["ap"] or 0) > (leading(best)["ap"] or 0)
        ):
            best = scores
            self._save(picked=bool(others) or event.step < event.total_steps)
        self.state = {"best": best, "picked_on": event.metrics["split"], "validations": [*others, scores]}
        write_atomically(self.job.run.best_scores, json.dumps(self.state, indent=2))

        waited = sum(best["step"] < each["step"] <= event.step for each in self.state["validations"])
        patience = self.job.trainer.config.train.patience
        if patience and waited >= patience and event.step < event.total_steps:
            log.info(
                "Stopping early, as %s has not risen since step %d (train.patience).",
                ap_name(best),
                best["step"],
            )
            event.stop()

    def _save(self, picked: bool) -> None:
        """Save the current weights. `picked` says that they were selected among several validations."""
        info = self.job.weights_info()
        info = info._replace(total_steps=info.step, picked=picked, **self.thresholds())
        save_weights(self.job.run.best_weights, self.job.trainer.saved_model, info)
