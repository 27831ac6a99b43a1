"""The config sections for training and scoring."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from frcnn.config.fields import (
    Count,
    Fraction,
    Many,
    NonNegative,
    OpenFraction,
    Positive,
    Section,
    UserPath,
    Whole,
)


class Train(Section):
    """The optimiser and its schedule."""

    epochs: Count = 12
    """The number of passes over the training split."""
    steps: Count | None = None
    """The number of optimiser steps. If it is set, `epochs` is ignored."""
    minutes: Positive | None = None
    """A [time budget](automatic.md#a-time-budget) for the whole command. The run is sized to fit it."""
    replans: tuple[tuple[Whole, Count], ...] = ()
    """A run with a time budget records `[step, length]` here for each plan, so that it can be repeated."""
    patience: Count | None = None
    """[Stop early](training.md#best-weights-and-early-stopping) after this many validations with no gain."""
    batch_size: Count = 8
    """The number of images in one optimiser step, summed over all processes."""
    accumulate: Count = 1
    """Run each process's share of a batch in this many parts, which needs less memory."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """SGD with momentum, AdamW, or [Muon](recipe.md#muon) for the new hidden layers with AdamW elsewhere."""
    lr: Positive | None = None
    """The peak learning rate. `null` is 0.00125 per image for SGD, and 0.0001 otherwise."""
    backbone_lr: Positive = 1.0
    """A factor on the learning rate of the backbone's last layers."""
    layer_decay: Positive = 1.0
    """Each sixth of the backbone's layers has this factor times the learning rate of the next sixth."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's β2."""
    cuda_graphs: bool = False
    """On one GPU, compile the model into [CUDA graphs](performance.md#on-a-gpu). Not yet tried on a GPU."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or AdamW's β1."""
    weight_decay: NonNegative | None = None
    """The weight decay. Biases and norms get none. `null` is 0.0001 for SGD, and 0.05 otherwise."""
    warmup_steps: Whole = 500
    """The learning rate rises over this many steps, or over a quarter of the run if that is fewer."""
    schedule: Literal["step", "cosine", "linear"] = "cosine"
    """How the learning rate decays. `linear` holds the peak for 30% of the run, and then falls to 0."""
    decay_at: Many[Fraction] = (2 / 3, 8 / 9)
    """With `schedule: step`, the fractions of the run at which the learning rate drops."""
    decay_factor: Fraction = 0.1
    """With `schedule: step`, the factor on the learning rate at each point in `decay_at`."""
    clip_norm: Positive | None = 10.0
    """The gradient's norm is clipped to this value. `null` turns clipping off."""
    ema: OpenFraction | None = None
    """Keep a moving average of the weights with this decay, and score and save the average."""
    init_from: UserPath | None = None
    """A run, weights file or torchvision state dict to [fine-tune](fine_tuning.md) from."""
    compile: bool | None = None
    """Whether to use `torch.compile`. `null` compiles [a long run on one GPU](performance.md#on-a-gpu)."""
    checkpoint_epochs: Count = 1
    """The number of epochs between checkpoints."""
    checkpoint_minutes: Positive = 15
    """A checkpoint is also written when the newest one is this many minutes old."""
    checkpoint_count: Annotated[int, Field(ge=2)] = 2
    """The number of checkpoints that are kept."""
    log_every: Count = 10
    """The number of steps between logged losses. Logging makes the host wait for the GPU."""

    @property
    def length_is_from_budget(self) -> bool:
        """Whether `replans` applies. It is ignored if its last length differs from `steps`."""
        return bool(self.replans) and self.replans[-1][1] == self.steps

    @field_validator("replans")
    @classmethod
    def _in_order(cls, plans: tuple[tuple[int, int], ...]) -> tuple[tuple[int, int], ...]:
        steady = all(a < b < min(before, after) for (a, before), (b, after) in pairwise(plans))
        if plans and (plans[0][0] or not steady):
            raise ValueError("these are not the plans that a run wrote; set train.replans=[]")
        return plans

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"batch_size ({self.batch_size}) does not split into {self.accumulate} equal parts; "
                "change accumulate or batch_size"
            )
        return self


class Eval(Section):
    """Validation and scoring."""

    every: Whole | None = None
    """The epochs between validations. 0 validates only at the end, and `null` validates up to 4 times."""
    time_share: Fraction | None = 0.1
    """The share of `train.minutes` that [scoring](automatic.md#the-time-for-scoring) may take. `null` always
    scores every image."""
    keep_best: bool = False
    """Also save the weights that [validate best](training.md#best-weights-and-early-stopping)."""
    batch_size: Count | None = None
    """The most images in one inference batch, all of one padded size. `null` is 1 on a CPU, 8 on a GPU."""
    pictures: Whole = 8
    """How many validation images are drawn with their detections."""
    allow_training_images: bool = False
    """Also score images that the model was trained on. The result [reports their number](leaks.md)."""
