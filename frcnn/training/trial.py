"""Trying a training step on Apple's GPU before a run relies on it."""

import logging

import torch

from frcnn.config import Config, override_config
from frcnn.models.build import build_detector
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances
from frcnn.training.trainer import SKIPPED, Trainer
from frcnn.utils.errors import UserError
from frcnn.utils.runtime import Runtime, choose_runtime

log = logging.getLogger(__name__)
SIDE = 128


def working_runtime(config: Config) -> Runtime:
    """`choose_runtime`, but `device: auto` leaves Apple's GPU for the CPU if the model fails there."""
    runtime = choose_runtime(config)
    if runtime.device.type != "mps" or config.device != "auto" or not (fault := _fault(config, runtime)):
        return runtime
    log.warning("Using the CPU, as a trial step failed on Apple's GPU: %.200s", fault)
    return choose_runtime(override_config(config, ["device=cpu"]))


def _fault(config: Config, runtime: Runtime) -> str:
    config = override_config(config, ["train.batch_size=2", "train.accumulate=1", "train.compile=false"])
    boxes, labels = torch.tensor([20.0, 30, 70, 90]).repeat(2, 1, 1), torch.zeros(2, 1, dtype=torch.long)
    images, sizes = torch.randint(256, (2, SIDE, SIDE, 3), dtype=torch.uint8), torch.full((2, 2), SIDE)
    batch = Batch(images, sizes, torch.arange(2), PaddedInstances.ground_truth(boxes, labels))
    try:
        trainer = Trainer(build_detector(config, 1, load_pretrained=False), config, runtime, total_steps=1)
        on_device = batch.to(runtime.device)
        skipped = trainer.step([on_device])[SKIPPED]
        trainer.exported.eval().detect(on_device.images, on_device.sizes)
    except UserError:
        return ""  # a fault of the config, which the run will report if it still has it
    except Exception as error:  # a missing operator and a failed kernel each have a type
        return str(error) or type(error).__name__
    return "its loss or gradient is not finite" if skipped else ""
