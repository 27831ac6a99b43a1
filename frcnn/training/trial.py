"""Choosing the device for a training, with a trial step if the device is Apple's GPU."""

import logging

import torch

from frcnn.config import Config, with_settings
from frcnn.config.fields import Task
from frcnn.models.build import build_detector
from frcnn.structures.batch import Batch
from frcnn.structures.geometry import box_corners
from frcnn.structures.padded import PaddedInstances
from frcnn.training.trainer import SKIPPED, Trainer
from frcnn.utils.errors import UserError, first_line
from frcnn.utils.memory import forbid_spilling
from frcnn.utils.runtime import Runtime, choose_runtime

log = logging.getLogger(__name__)
SIDE = 128  # of the images in the trial step


def working_runtime(config: Config) -> Runtime:
    """Return the runtime to train with. `device: auto` gives the CPU if the model fails on Apple's GPU."""
    runtime = choose_runtime(config)
    forbid_spilling(runtime.device)
    if runtime.device.type != "mps" or config.device != "auto" or not (fault := _fault(config, runtime)):
        return runtime
    log.warning("Using the CPU, because a trial step failed on Apple's GPU: %s", fault)
    return choose_runtime(with_settings(config, {"device": "cpu"}))


def with_task_targets(gt: PaddedInstances, task: Task) -> PaddedInstances:
    """Return made-up ground truth on the CPU with the fields that `task` needs. Each shape fills its box."""
    if task == "masks":
        return gt.replace(box_masks=torch.full((*gt.valid.shape, 2, 2), 255).byte(), has_mask=gt.valid)
    return gt.replace(corners=torch.from_numpy(box_corners(gt.boxes.numpy()))) if task == "rotated" else gt


def _fault(config: Config, runtime: Runtime) -> str:
    """Return why one training step and one inference fail on `runtime`, or "" if they work."""
    config = with_settings(config, {"train.batch_size": 2, "train.accumulate": 1, "train.compile": False})
    boxes, labels = torch.tensor([20.0, 30, 70, 90]).repeat(2, 1, 1), torch.zeros(2, 1, dtype=torch.long)
    images, sizes = torch.randint(256, (2, SIDE, SIDE, 3), dtype=torch.uint8), torch.full((2, 2), SIDE)
    gt = with_task_targets(PaddedInstances.ground_truth(boxes, labels), config.task)
    batch = Batch(images, sizes, torch.arange(2), gt)
    try:
        trainer = Trainer(build_detector(config, 1, load_pretrained=False), config, runtime, total_steps=1)
        on_device = batch.to(runtime.device)
        skipped = trainer.step([on_device])[SKIPPED]
        trainer.saved_model.eval().detect(on_device.images, on_device.sizes)
    except UserError:
        return ""  # the config is at fault and not the device, so the run itself reports it
    except Exception as error:  # a missing operator and a failed kernel raise different types
        return first_line(error)
    return "the loss or gradient is not finite" if skipped else ""
