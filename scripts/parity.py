"""Train torchvision's Faster R-CNN or Mask R-CNN with frcnn's batches, schedule and scoring.

Train frcnn with the same arguments to compare the two. docs/recipe.md and docs/masks.md have the figures.
With `train.minutes`, torchvision gets the whole time for its training steps.
"""

import argparse
import time

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from frcnn.config import Config, load_config
from frcnn.data.dataset import load_for_training
from frcnn.data.images.pictures import as_pixels
from frcnn.data.loader.batch_sampler import BatchSpec, steps_per_epoch, training_batches
from frcnn.data.loader.batches import make_batch
from frcnn.data.loader.targets import sample_objects
from frcnn.data.records import Record
from frcnn.evaluation.metrics import score
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_from_pixels, rasterise
from frcnn.structures.shapes import shape_column
from frcnn.training.optimizer import learning_rate
from frcnn.utils.runtime import Runtime, choose_runtime


def build(config: Config, num_classes: int) -> nn.Module:
    """Return torchvision's model with the config's pretrained ResNet, input size and limits."""
    backbone = resnet_fpn_backbone(backbone_name=config.model.backbone.partition(".")[0], weights=None)
    backbone.body.load_state_dict(timm.create_model(config.model.backbone, True, num_classes=0).state_dict())
    return (MaskRCNN if config.task == "masks" else FasterRCNN)(
        backbone,
        num_classes + 1,
        config.input.short_side,
        config.input.longest,
        box_batch_size_per_image=config.proposal_target.samples,
        box_detections_per_img=config.detection.max_detections,
    )


def inputs(spec: BatchSpec, device: torch.device) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """Return a batch's images and targets in the form that torchvision takes."""
    batch, images, targets = make_batch(spec._replace(task="boxes"), False), [], []
    for image, sample in zip(batch.images, spec.samples, strict=True):
        (height, width), objects = sample.extent, sample_objects(sample.for_task(spec.task), False)
        arrays = {"boxes": objects.boxes, "labels": objects.labels + 1}
        if spec.task == "masks":
            masks = [rasterise(shape, (0, 0, width, height)) for shape in objects.shapes]
            arrays["masks"] = np.array(masks, np.uint8).reshape(-1, height, width)
        images.append(image[:height, :width].to(device).permute(2, 0, 1) / 255)
        targets.append({name: torch.from_numpy(array).to(device) for name, array in arrays.items()})
    return images, targets


def train(model: nn.Module, records: list[Record], config: Config, runtime: Runtime) -> int:
    """Train `model` with SGD, and return the number of steps that it took."""
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(learning, momentum=0.9, weight_decay=1e-4)
    steps = config.train.steps or config.train.epochs * steps_per_epoch(records, config)
    start, done = time.perf_counter(), 0
    for spec in training_batches(records, config, range(10**6 if config.train.minutes else steps)):
        optimizer.param_groups[0]["lr"] = learning_rate(config.train, done, steps)
        optimizer.zero_grad()
        with runtime.autocast():
            total = torch.stack(list(model(*inputs(spec, runtime.device)).values())).sum()
        total.backward()
        nn.utils.clip_grad_norm_(learning, config.train.clip_norm or torch.inf)
        optimizer.step()
        done += 1
        if config.train.minutes:
            steps = int(done * 60 * config.train.minutes / (time.perf_counter() - start))
        if done >= steps:
            break
    return done


def detect(model: nn.Module, record: Record, config: Config, runtime: Runtime) -> Instances:
    """Return the detections of `model` in one image."""
    image = torch.from_numpy(as_pixels(record.path, config.input)).to(runtime.device)
    with torch.no_grad(), runtime.autocast():
        found = model.eval()([image.permute(2, 0, 1) / 255])[0]
    boxes, scores = (found[key].double().cpu().numpy() for key in ("boxes", "scores"))
    result = Instances(boxes=boxes, scores=scores, labels=found["labels"].cpu().numpy() - 1)
    if "masks" not in found:
        return result
    masks = (found["masks"][:, 0] >= 0.5).cpu().numpy()
    return result.replace(shapes=shape_column([mask_from_pixels(mask) for mask in masks]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    config = load_config(args.config, args.overrides)
    dataset, runtime = load_for_training(config), choose_runtime(config)
    val = dataset.splits["val"]

    torch.manual_seed(config.seed)
    model = build(config, len(dataset.classes)).to(runtime.device).to(memory_format=torch.channels_last)
    steps = train(model, dataset.splits["train"].records, config, runtime)
    results = [detect(model, record, config, runtime) for record in val.records]
    metrics = score(val, results, dataset.classes, config.detection.max_detections)
    scores = [f"{key} {metrics[key]:.3f}" for key in ("ap", "ap50", "mask_ap", "mask_ap50") if key in metrics]
    print(f"torchvision, seed {config.seed}, {steps} steps: {', '.join(scores)}")


if __name__ == "__main__":
    main()
