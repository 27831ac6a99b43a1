"""The sections of training and scoring."""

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
    """Passes over the training split."""
    steps: Count | None = None
    """Optimiser steps. Wins over `epochs`."""
    minutes: Positive | None = None
    """A [time budget](automatic.md#a-time-budget) for the whole command, which sets or cuts the length."""
    replans: tuple[tuple[Whole, Count], ...] = ()
    """Written by a run with a budget: `[step, length]` for each of its plans. It lets the run be repeated."""
    patience: Count | None = None
    """[Stop early](training.md#best-weights-and-early-stopping) after this many validations with no gain."""
    batch_size: Count = 8
    """Images in one optimiser step, over all processes."""
    accumulate: Count = 1
    """Run each process's share of a batch in this many parts, which needs less memory."""
    optimizer: Literal["sgd", "adamw"] = "sgd"
    """SGD with momentum, or AdamW."""
    lr: Positive | None = None
    """The peak learning rate. `null` is 0.00125 per image for SGD, and 0.0001 for AdamW."""
    backbone_lr: Positive = 1.0
    """A factor on the learning rate of the backbone's last layers."""
    layer_decay: Positive = 1.0
    """And a further factor for each sixth of the backbone nearer to the input."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    """AdamW's β2."""
    cuda_graphs: bool = False
    """On one GPU, replay both passes as [CUDA graphs](performance.md#on-a-gpu). It has never been run."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum, or AdamW's β1."""
    weight_decay: NonNegative | None = None
    """Applied to weights, not to biases or norms. `null` is 0.0001 for SGD, and 0.05 for AdamW."""
    warmup_steps: Whole = 500
    """The learning rate rises over this many steps, or over a quarter of the run if that is fewer."""
    schedule: Literal["step", "cosine"] = "cosine"
    """How the learning rate decays."""
    decay_at: Many[Fraction] = (2 / 3, 8 / 9)
    """With `step`: the fractions of the run at which it is multiplied by `decay_factor`."""
    decay_factor: Fraction = 0.1
    """See `decay_at`."""
    clip_norm: Positive | None = 10.0
    """The gradient's norm is cut to this. `null` turns clipping off."""
    ema: OpenFraction | None = None
    """Keep a moving average of the weights with this decay, and score and save the average."""
    init_from: UserPath | None = None
    """A run, weights file or torchvision state dict to [fine-tune](fine_tuning.md) from."""
    compile: bool | None = None
    """Use `torch.compile`. `null` does so [in a long run on one GPU](performance.md#on-a-gpu)."""
    checkpoint_epochs: Count = 1
    """Epochs between checkpoints."""
    checkpoint_minutes: Positive = 15
    """A checkpoint is also written when the last is this old."""
    checkpoint_count: Annotated[int, Field(ge=2)] = 2
    """How many are kept."""
    log_every: Count = 10
    """Steps between reads of the losses. Each read makes the host wait for the GPU."""

    @property
    def length_is_from_budget(self) -> bool:
        """Plans that end in another length than `steps` are not this run's."""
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
    """Scoring."""

    every: Whole | None = None
    """Epochs between validations. 0 scores only the final weights; `null` scores up to 4 times a run."""
    keep_best: bool = False
    """Also save the weights that [validate best](training.md#best-weights-and-early-stopping)."""
    batch_size: Count | None = None
    """`null` is 1 on a CPU and 8 on a GPU. Only images of the same padded size share a batch."""
    pictures: Whole = 8
    """How many validation images are drawn with their detections."""
    allow_training_images: bool = False
    """Score images that the weights trained on too. The result [says how many](leaks.md)."""
