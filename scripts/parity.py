"""Train torchvision's Faster R-CNN with frcnn's batches, schedule and scoring, and print the AP.

Train frcnn with the same arguments to compare the two. docs/recipe.md has the figures.
"""

import argparse

import timm
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from frcnn.config import load_config
from frcnn.data.dataset import load_for_training
from frcnn.data.images.pictures import as_pixels
from frcnn.data.loader.batch_sampler import steps_per_epoch, training_batches
from frcnn.data.loader.batches import load_batches
from frcnn.evaluation.metrics import score
from frcnn.structures.instances import Instances
from frcnn.training.optimizer import learning_rate
from frcnn.utils.runtime import choose_runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    config = load_config(args.config, args.overrides)
    dataset, runtime = load_for_training(config), choose_runtime(config)
    train, val = dataset.splits["train"], dataset.splits["val"]

    torch.manual_seed(config.seed)
    backbone = resnet_fpn_backbone(backbone_name=config.model.backbone.partition(".")[0], weights=None)
    backbone.body.load_state_dict(timm.create_model(config.model.backbone, True, num_classes=0).state_dict())
    model = FasterRCNN(
        backbone,
        len(dataset.classes) + 1,
        config.input.short_side,
        config.input.longest,
        box_batch_size_per_image=config.proposal_target.samples,
    ).to(runtime.device)
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(learning, momentum=0.9, weight_decay=1e-4)

    steps = config.train.steps or config.train.epochs * steps_per_epoch(train.records, config)
    specs = training_batches(train.records, config, range(steps))
    for step, batch in enumerate(load_batches(specs, config.data, runtime.device)):
        images = [
            image[:height, :width].permute(2, 0, 1) / 255
            for image, (height, width) in zip(batch.images, batch.sizes.tolist(), strict=True)
        ]
        targets = [
            {"boxes": boxes[valid], "labels": labels[valid] + 1}
            for boxes, labels, valid in zip(batch.gt.boxes, batch.gt.labels, batch.gt.valid, strict=True)
        ]
        optimizer.param_groups[0]["lr"] = learning_rate(config.train, step, steps)
        optimizer.zero_grad()
        with runtime.autocast():
            total = torch.stack(list(model(images, targets).values())).sum()
        total.backward()
        torch.nn.utils.clip_grad_norm_(learning, config.train.clip_norm or torch.inf)
        optimizer.step()

    results = []
    for record in val.records:
        image = torch.from_numpy(as_pixels(record.path, config.input)).to(runtime.device)
        with torch.no_grad(), runtime.autocast():
            found = model.eval()([image.permute(2, 0, 1) / 255])[0]
        boxes, scores = (found[key].double().cpu().numpy() for key in ("boxes", "scores"))
        results.append(Instances(boxes=boxes, scores=scores, labels=found["labels"].cpu().numpy() - 1))
    metrics = score(val, results, dataset.classes, 100)
    print(f"torchvision, seed {config.seed}: AP {metrics['ap']:.3f}, AP50 {metrics['ap50']:.3f}")


if __name__ == "__main__":
    main()
