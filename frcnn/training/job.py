"""What a training is asked to do, and all that it works with."""

from pathlib import Path
from typing import NamedTuple

from frcnn.config import Config
from frcnn.data.records import Dataset
from frcnn.data.samples import Data, Transform
from frcnn.data.splits.history import History
from frcnn.data.splits.holdout import HeldOut
from frcnn.models.parts import Parts
from frcnn.training.budget import Budget
from frcnn.training.trainer import Trainer
from frcnn.weights.file import WeightsInfo
from frcnn.weights.run_folder import RunFolder


class Request(NamedTuple):
    config: Config
    out: Path | None
    name: str
    resume: bool
    data: Data | None  # in place of `data.root`
    transform: Transform | None
    parts: Parts
    started: float  # when the command began, by `budget.now`

    def own(self) -> dict[str, str]:
        """What was passed from Python, and must be passed again to resume."""
        transform = getattr(self.transform, "__name__", type(self.transform).__name__)
        return self.parts.names() | ({"transform": transform} if self.transform else {})


class Job(NamedTuple):
    run: RunFolder
    dataset: Dataset
    trainer: Trainer
    epoch_steps: int
    held_out: HeldOut
    history: History
    request: Request
    budget: Budget | None

    @property
    def validation_interval(self) -> int:
        """In steps. 0 scores only the final weights."""
        epochs = self.trainer.schedule.first_length / self.epoch_steps
        return self.epoch_steps * self.trainer.config.epochs_per_validation(epochs)

    def config_as_run(self) -> Config:
        """The config that takes the same steps without looking at a clock."""
        config, schedule = self.trainer.config, self.trainer.schedule
        if self.budget is None:
            return config
        steps = {"minutes": None, "steps": schedule.length, "replans": tuple(map(tuple, schedule.plans))}
        return config.model_copy(update={"train": config.train.model_copy(update=steps)})

    def weights_info(self) -> WeightsInfo:
        """What the weights file says of the trainer's current step."""
        return WeightsInfo(
            self.config_as_run(),
            self.dataset.classes,
            self.dataset.splits["train"].category_ids,
            self.trainer.steps_done,
            self.trainer.total_steps,
            self.held_out,
            self.history,
            self.request.parts.names(),
        )
