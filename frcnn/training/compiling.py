"""Running the training pass through `torch.compile`, and continuing without it when it fails."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from frcnn.config.train import Train
from frcnn.models.detector import Detector
from frcnn.models.losses import Losses
from frcnn.structures.batch import Batch
from frcnn.training.shapes import BatchShape
from frcnn.utils.errors import first_line

log = logging.getLogger(__name__)
MAX_SHAPES = 8
# Compiling one shape is estimated to take 90 seconds, and to save 90 ms in each pass on a mid-range GPU.
PASSES_PER_SHAPE = 1000
BUDGET_MINUTES_PER_SHAPE = 15  # so that compiling takes about a tenth of a time budget at most
LOSS_TOLERANCE = 0.25  # wide, because rounding in half precision changes which RoIs are sampled
RECOMPILE_LIMIT = 64  # PyTorch's default of 8 is shared by all the trainings in a process


def shape_limit(settings: Train, device: torch.device, steps: int) -> int:
    """Return the most fixed shapes that a run may use. With 0, batches keep the loader's shapes."""
    if device.type != "cuda" or settings.compile is False:
        return 0
    if settings.compile or settings.cuda_graphs:
        return MAX_SHAPES
    return min(MAX_SHAPES, steps * settings.accumulate // PASSES_PER_SHAPE)


class CompiledDetector(nn.Module):
    """A detector's training pass, compiled for the batches that the settings select."""

    def __init__(
        self,
        model: Detector,
        settings: Train,
        device: torch.device,
        shapes: Sequence[BatchShape],
        processes: int,
    ) -> None:
        """Decide what to compile. Nothing is compiled until the first batch that needs it.

        Args:
            model: The detector.
            settings: The `train` section of the config.
            device: The device that `model` is on.
            shapes: The fixed shapes of the run, the most used first. If there are none, `train.compile=true`
                compiles batches of any shape.
            processes: The number of processes in the training.
        """
        super().__init__()
        self.model, self.shapes = model, list(shapes)
        graphs = settings.cuda_graphs and device.type == "cuda" and processes == 1
        requested = bool(settings.compile or (graphs and settings.compile is None))
        if settings.minutes and not requested:
            del self.shapes[int(settings.minutes / BUDGET_MINUTES_PER_SHAPE) :]
        self.is_wanted = requested or (bool(self.shapes) and processes == 1)
        self.is_enabled = self.is_wanted
        if self.is_wanted and (obstacle := _obstacle(device)):
            level = logging.WARNING if requested else logging.DEBUG
            log.log(level, "Training runs uncompiled, because %s.", obstacle)
            self.is_enabled = False
        self.uses_graphs = graphs and self.is_enabled
        self.compiled_pass: Callable[[Batch, Tensor], Losses] | None = None
        self.seen: set[object] = set()  # the inputs that have been compiled and checked

    def compiles(self, batch: Batch) -> bool:
        """Return whether `batch` would run through compiled code."""
        return self.is_enabled and (not self.shapes or BatchShape.of(batch) in self.shapes)

    def forward(self, batch: Batch, num_objects: Tensor) -> Losses:
        """Return the detector's losses.

        The first time that a shape is compiled, its loss is compared with the uncompiled model's loss. A
        large difference raises a `RuntimeError`.
        """
        if not self.compiles(batch):
            return self.model(batch, num_objects)
        if self.compiled_pass is None:
            log.info("Compiling the model. Each new batch shape may pause the training for a few minutes.")
            self.compiled_pass = torch.compile(
                self.model.__call__,
                dynamic=False if self.shapes else None,
                mode="reduce-overhead" if self.uses_graphs else None,
            )
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        key = (len(batch.images), BatchShape.of(batch)) if self.shapes else "any shape"
        if key in self.seen:
            return self.compiled_pass(batch, num_objects)

        log.debug("Compiling for %s.", key)
        with torch._dynamo.config.patch({"recompile_limit": RECOMPILE_LIMIT} if self.shapes else {}):
            losses = self.compiled_pass(batch, num_objects)
        self.seen.add(key)
        self._check(losses, batch, num_objects)
        return losses

    def disable(self) -> None:
        """Run every later batch uncompiled."""
        if self.uses_graphs:
            torch.compiler.reset()  # frees the memory that the CUDA graphs hold
        self.is_enabled = self.uses_graphs = False
        self.compiled_pass = None

    def give_up(self, error: Exception) -> None:
        """Report that compiled code raised `error`, and run every later batch uncompiled."""
        log.warning("Compiling failed, so training continues uncompiled: %s", first_line(error))
        log.debug("The compiler's error:", exc_info=error)
        self.disable()

    @torch.no_grad()
    def _check(self, losses: Losses, batch: Batch, num_objects: Tensor) -> None:
        """Raise if `losses` are far from those of the uncompiled model."""
        buffers = {name: each.clone() for name, each in self.model.named_buffers()}  # BatchNorm changes them
        uncompiled = torch.func.functional_call(self.model, buffers, (batch, num_objects))
        found, expected = (float(sum(each.terms.values())) for each in (losses, uncompiled))
        if math.isfinite(expected) and not math.isclose(found, expected, rel_tol=LOSS_TOLERANCE):
            raise RuntimeError(f"The compiled loss is {found:.3g}, but the uncompiled is {expected:.3g}.")


@contextmanager
def cudnn_tuning(enabled: bool) -> Iterator[None]:
    """If `enabled`, let cuDNN time its kernels on each new shape inside the block, and keep the fastest."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before or enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _obstacle(device: torch.device) -> str:
    """Return the reason that PyTorch cannot compile for `device`, or an empty string if none is known."""
    if device.type == "cuda" and find_spec("triton") is None:
        return "Triton is not installed (PyTorch for Windows comes without it)"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton does not support a GPU this old"
    return ""
