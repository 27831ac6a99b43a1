"""`Request` holds the arguments of a training, and `Job` holds everything that its loop works with."""

from pathlib import Path
from typing import NamedTuple

from frcnn.config import Config
from frcnn.data.records import Dataset
from frcnn.data.samples import Data, Transform
from frcnn.models.parts import Parts
from frcnn.training.budget import Budget
from frcnn.training.trainer import Trainer
from frcnn.utils.progress import Progress
from frcnn.weights.metadata import WeightsInfo
from frcnn.weights.run_folder import RunFolder


class Request(NamedTuple):
    """The arguments of a training."""

    config: Config
    out: Path | None  # the run folder; None makes a new one under runs/
    name: str  # of that new folder
    data: Data | None  # used instead of `data.root`
    transform: Transform | None
    parts: Parts
    progress: Progress
    started: float  # when the command began, by `budget.now`

    def python_objects(self) -> dict[str, str]:
        """Return the names of the parts and the transform, which must be passed again to resume."""
        transform = getattr(self.transform, "__name__", type(self.transform).__name__)
        return self.parts.names() | ({"transform": transform} if self.transform else {})


class Job(NamedTuple):
    """A training that is ready for its next step."""

    run: RunFolder
    run_id: str
    dataset: Dataset
    trainer: Trainer
    epoch_steps: int
    training_scale: float  # as in `WeightsInfo`
    request: Request
    budget: Budget | None

    @property
    def validation_interval(self) -> int:
        """The number of steps between validations. With 0, only the final weights are scored."""
        epochs = self.trainer.schedule.first_length / self.epoch_steps
        return self.epoch_steps * self.trainer.config.epochs_per_validation(epochs)

    def config_as_run(self) -> Config:
        """Return a config that repeats this run, with a number of steps instead of a time budget."""
        config, schedule = self.trainer.config, self.trainer.schedule
        if self.budget is None:
            return config
        steps = {"minutes": None, "steps": schedule.length, "replans": tuple(map(tuple, schedule.plans))}
        return config.model_copy(update={"train": config.train.model_copy(update=steps)})

    def weights_info(self) -> WeightsInfo:
        """Return the description of the weights at the trainer's current step."""
        return WeightsInfo(
            config=self.config_as_run(),
            classes=self.dataset.classes,
            category_ids=self.dataset.splits["train"].category_ids,
            step=self.trainer.steps_done,
            total_steps=self.trainer.total_steps,
            parts=self.request.parts.names(),
            training_scale=self.training_scale,
            run_id=self.run_id,
        )
