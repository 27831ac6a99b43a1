"""Small generated inputs that many tests share."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from frcnn.config import Config, dump_config, load_config, override_config
from frcnn.config.yaml_text import parse_yaml
from frcnn.data.records import Record
from frcnn.structures.batch import Batch
from frcnn.structures.instances import Instances
from frcnn.structures.padded import PaddedInstances

ROOT = Path(__file__).resolve().parents[1]
TINY = [
    "device=cpu",
    "precision=fp32",
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "model.fpn_channels=16",
    "roi_head.hidden=32",
    "input.short_side=64",
    "proposal.pre_nms_train=100",
    "proposal.pre_nms_test=100",
    "proposal.post_nms_train=60",
    "proposal.post_nms_test=40",
    "proposal_target.samples=16",
    "anchor_target.samples=32",
    "train.batch_size=2",
    "data.workers=0",
    "eval.pictures=1",
]
RECIPE = [  # the parts that custom.yaml switches on
    *("model.normalise=true", "roi_head.backbone_logits=true", "anchor_target.matching=nearest"),
    *("proposal_target.by_object=true", "proposal_target.jittered_copies=2"),
    *(
        "roi_head.norm=true",
        "roi_head.shared_box=true",
        "roi_head.cascade=[0.6]",
        "roi_head.iou_targets=true",
    ),
    *("detection.objectness_weight=0.3", "detection.nms_iou=0.7", "detection.soft_nms_sigma=0.5"),
]
TINY_MASKS = ["task=masks", "mask_head.depth=1", "mask_head.channels=16", "mask_head.pool_size=7"]
COLORS = {"red": (230, 40, 40), "green": (40, 230, 40), "blue": (60, 60, 250)}


def settings(*overrides):
    return override_config(Config(), overrides)


def saved_and_read(config):
    """Return the config as a run gets it back from its config.yaml."""
    return load_config(parse_yaml(dump_config(config), "config.yaml"))


def tiny_config(*overrides):
    return settings(*TINY, *overrides)


def random_boxes(rng, count, height, width, step=1):
    """Corners are multiples of `step`, so a coarse step gives many exact ties."""
    x1, y1 = rng.integers(0, width // step, count), rng.integers(0, height // step, count)
    x2, y2 = rng.integers(x1 + 1, width // step + 1), rng.integers(y1 + 1, height // step + 1)
    return torch.tensor(np.stack([x1, y1, x2, y2], axis=1) * step, dtype=torch.float32)


def ground_truth(boxes, labels=None, ignored=None):
    """Pads with a large box, so that code which forgets the mask is caught."""
    images, most = len(boxes), max(1, *map(len, boxes))
    ignored = ignored or [torch.zeros(0, 4)] * images
    gt = PaddedInstances(
        boxes=torch.tensor([0.0, 0, 40, 40]).repeat(images, most, 1),
        labels=torch.ones(images, most, dtype=torch.long),
        valid=torch.zeros(images, most, dtype=torch.bool),
        ignore_boxes=torch.zeros(images, max(map(len, ignored)), 4),
    )
    for image, own in enumerate(boxes):
        gt.boxes[image, : len(own)] = torch.as_tensor(own).reshape(-1, 4)
        gt.labels[image, : len(own)] = labels[image] if labels else 0
        gt.valid[image, : len(own)] = True
        gt.ignore_boxes[image, : len(ignored[image])] = torch.as_tensor(ignored[image])
    return gt


def random_batch(seed=0, sizes=((64, 96), (56, 70)), objects=(4, 2), canvas=(64, 96)):
    rng = np.random.default_rng(seed)
    boxes = [random_boxes(rng, count, *size) for count, size in zip(objects, sizes, strict=True)]
    labels = [torch.tensor(rng.integers(0, 3, count)) for count in objects]
    images = torch.tensor(rng.integers(0, 256, (len(sizes), *canvas, 3), dtype=np.uint8))
    seeds = torch.tensor(rng.integers(1 << 32, size=len(sizes)))
    return Batch(images, torch.tensor(sizes), seeds, ground_truth(boxes, labels))


def record(boxes, labels=None, difficult=(), crowd=(), size=(100, 100), id=0, path=None):
    """`difficult` and `crowd` list object indices."""
    boxes = np.array(boxes, np.float64).reshape(-1, 4)
    index = np.arange(len(boxes))
    objects = Instances(
        boxes=boxes,
        labels=np.array(labels if labels is not None else index * 0, np.int64),
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(1),
        difficult=np.isin(index, difficult),
        crowd=np.isin(index, crowd),
        usable=np.ones(len(boxes), bool),
    )
    return Record(id, path, *size, 1, objects)


def scenes(count, seed=0, prefix="im"):
    """`{name: ((height, width), [(class, box), ...])}`, with one object in each half of an image."""
    rng = np.random.default_rng(seed)
    made = {}
    for number in range(count):
        height, width = (64, 96) if number % 3 else (80, 64)
        objects = []
        for half in range(2):
            w, h = int(rng.integers(16, 28)), int(rng.integers(16, 40))
            x, y = half * width // 2 + int(rng.integers(1, width // 2 - w)), int(rng.integers(1, height - h))
            objects.append((list(COLORS)[(number + half) % 3], (x, y, x + w, y + h)))
        made[f"{prefix}{number}"] = ((height, width), objects)
    return made


def paint(size, objects):
    image = Image.new("RGB", size[::-1], (20, 20, 20))
    for name, (x1, y1, x2, y2) in objects:
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), COLORS.get(name, (255, 255, 255)))
    return image


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(folder, made, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, scene in made.items():
        paint(*scene).save(folder / f"{name}{suffix}")


def voc_xml(size, objects, filename="unknown.png"):
    rows = "".join(
        f"  <object>\n    <name>{name}</name>\n    <difficult>0</difficult>\n"
        f"    <bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n  </object>\n"
        for name, (x1, y1, x2, y2) in objects
    )
    return (
        f"<annotation>\n  <filename>{filename}</filename>\n"
        f"  <size><width>{size[1]}</width><height>{size[0]}</height></size>\n{rows}</annotation>\n"
    )


def write_voc(images, annotations, made):
    write_images(images, made)
    for name, scene in made.items():
        write(annotations / f"{name}.xml", voc_xml(*scene, f"{name}.png"))


def write_devkit(root, **splits):
    for split, made in splits.items():
        write_voc(root / "JPEGImages", root / "Annotations", made)
        write(root / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{name}\n" for name in made))
    return root


def coco_document(made, ids=(1, 2, 3)):
    categories = dict(zip(COLORS, ids, strict=True))
    rows = [
        {"image_id": image, "category_id": categories[name], "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": 0}
        for image, (_, objects) in enumerate(made.values())
        for name, (x1, y1, x2, y2) in objects
    ]
    return {
        "images": [
            {"id": image, "file_name": f"{name}.png", "height": size[0], "width": size[1]}
            for image, (name, (size, _)) in enumerate(made.items())
        ],
        "annotations": [row | {"id": number} for number, row in enumerate(rows)],
        "categories": [{"id": category, "name": name} for name, category in categories.items()],
    }


def write_coco(images, file, made, ids=(1, 2, 3)):
    write_images(images, made)
    write(file, json.dumps(coco_document(made, ids), indent=1))


def write_yolo(images, labels, made):
    write_images(images, made)
    for name, ((height, width), objects) in made.items():
        lines = [
            f"{list(COLORS).index(kind)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
            f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
            for kind, (x1, y1, x2, y2) in objects
        ]
        write(labels / f"{name}.txt", "".join(lines))


def as_scenes(dataset, *uses):
    """The splits' training boxes in the form of `scenes`."""
    return {
        Path(each.path).stem: (
            (each.height, each.width),
            [
                (dataset.classes[label], tuple(round(value, 3) for value in box))
                for box, label in zip(
                    each.training_objects(False).boxes.tolist(),
                    each.training_objects(False).labels.tolist(),
                    strict=True,
                )
            ],
        )
        for use in uses or ("train", "val")
        for each in dataset.splits[use].records
    }
