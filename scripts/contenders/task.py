"""The task that every framework is timed on, and the optimiser step for torchvision and Detectron2."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

RATE = 1e-6  # so low that the work stays the same from step to step
BACKGROUND_BIAS = 6.0  # as in a trained head, few boxes pass the score threshold


@dataclass
class Task:
    device: str
    precision: str
    backbone: str
    rois: int
    classes: int
    overrides: list[str]  # for frcnn
    autotune: bool
    images: Tensor  # [B, 3, H, W] uint8, on the host: each step includes the copy
    boxes: Tensor  # [B, G, 4]
    labels: Tensor  # [B, G] from 0
    with_masks: bool  # each object's mask is then the ellipse inside its box
    weights: dict[str, Tensor]  # the backbone's, under torchvision's names

    def __post_init__(self) -> None:
        torch.backends.cudnn.benchmark = self.autotune
        self.images = self.pinned(self.images)

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith("cuda")

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory() if self.on_gpu else tensor

    def autocast(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(torch.device(self.device).type, dtype, enabled=self.precision != "fp32")

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


def ellipses(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return the masks `[..., height, width]` of the ellipses inside the `boxes` `[..., 4]`, as uint8."""
    x1, y1, x2, y2 = boxes[..., None, None].unbind(-3)
    x, y = torch.arange(width) + 0.5, torch.arange(height)[:, None] + 0.5
    return (((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 < 1).byte()


class PeerTrainer:
    """Trains another framework's model as frcnn does: channels-last, loss scaling, clipping and fused SGD."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        self.model, self.task = model.to(task.device).to(memory_format=torch.channels_last), task
        self.learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(self.learning, RATE, momentum=0.9, weight_decay=1e-4, fused=True)
        self.scaler = torch.amp.GradScaler(torch.device(task.device).type, enabled=task.precision == "fp16")

    def step(self, losses: Callable[[], Mapping[str, Tensor]]) -> None:
        self.model.train()
        self.optimizer.zero_grad()
        with self.task.autocast():
            total = torch.stack([loss.float() for loss in losses().values()]).sum()
        self.scaler.scale(total).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.learning, 10.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
