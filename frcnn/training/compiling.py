"""What a long run on a GPU can afford: compiling its common shapes, and having cuDNN try its kernels."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from frcnn.models.losses import Losses
from frcnn.structures.batch import Batch
from frcnn.training.cuda_graphs import padded_objects

log = logging.getLogger(__name__)
Forward = Callable[[Batch, Tensor], Losses]
SEEN_CALLS = 200  # after which each shape's share of the run is known
REPAYING_CALLS = 5000  # two minutes of compiling, at 25 ms saved in a call
MAX_SHAPES = 6  # PyTorch compiles one function 8 times at most
LOSS_TOLERANCE = 0.25  # half precision alone changes which RoIs are sampled
AUTOTUNED_STEPS = 2000  # the trials take a second or two for each shape


class CommonShapes:
    """The forward pass, compiled for each shape that will come often enough to repay it, and else plain."""

    def __init__(self, forward: Forward, calls_left: Callable[[], int]) -> None:
        self.plain, self.calls_left = forward, calls_left
        self.compiled: Forward | None = None
        self.calls: Counter[tuple[torch.Size, ...]] = Counter()
        self.chosen: set[tuple[torch.Size, ...]] = set()
        self.enabled = True

    def __call__(self, batch: Batch, num_objects: Tensor) -> Losses:
        padded = batch._replace(gt=padded_objects(batch.gt))
        shape = batch.images.shape, padded.gt.boxes.shape, padded.gt.ignore_boxes.shape
        self.calls[shape] += 1
        if not (self.enabled and (shape in self.chosen or self._would_repay(shape))):
            return self.plain(batch, num_objects)
        if self.compiled is not None and shape in self.chosen:
            return self.compiled(padded, num_objects)

        log.info("Compiling the step for images of %d×%d, which takes minutes.", shape[0][2], shape[0][1])
        self.chosen.add(shape)
        if self.compiled is None:
            self.compiled = torch.compile(self.plain, dynamic=False)
        with torch.no_grad():
            expected = _total(self.plain(batch, num_objects))
        losses = self.compiled(padded, num_objects)
        if not math.isclose(_total(losses), expected, rel_tol=LOSS_TOLERANCE):
            raise RuntimeError(f"its loss is {_total(losses):.3g}, and the plain step's {expected:.3g}")
        return losses

    def give_up(self, error: Exception) -> bool:
        """Whether compiled code may have caused `error`. If so, none runs again."""
        if not (self.enabled and self.chosen):
            return False
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        log.info("Going on as with train.compile=false, since compiled code failed (%.200s).", reason)
        self.enabled = False
        return True

    def _would_repay(self, shape: tuple[torch.Size, ...]) -> bool:
        seen = self.calls.total()
        expected = self.calls[shape] / seen * self.calls_left()
        return seen >= SEEN_CALLS and expected >= REPAYING_CALLS and len(self.chosen) < MAX_SHAPES


@contextmanager
def autotuned(on: bool) -> Iterator[None]:
    """`cudnn.benchmark`, for the steps alone. Validation has too many shapes for it."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or on
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _total(losses: Losses) -> float:
    return float(torch.stack(list(losses.terms.values())).detach().sum())
