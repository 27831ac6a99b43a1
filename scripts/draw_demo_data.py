"""Draws the demo's dataset, in COCO format: discs, crates, thin poles and tiny sparks on cluttered ground."""

import argparse
import colorsys
import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("disc", "crate", "pole", "spark")
SPLITS = {"train": 300, "val": 50}
HEIGHT, WIDTH = 192, 256
MARGIN = 3

Box = tuple[int, int, int, int]  # x, y, width, height


def random_size(kind: str, rng: np.random.Generator) -> tuple[int, int]:
    side = int(rng.integers(22, 56))
    if kind == "pole":
        return int(rng.integers(5, 9)), 2 * side
    if kind == "spark":
        return side // 8 + 5, side // 8 + 5
    return (side, side) if kind == "disc" else (side, round(side * rng.uniform(0.6, 1.2)))


def apart(a: Box, b: Box) -> bool:
    return any(a[i] + a[i + 2] + MARGIN <= b[i] or b[i] + b[i + 2] + MARGIN <= a[i] for i in (0, 1))


def draw_scene(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[str, Box]]]:
    ground = rng.integers(30, 110, (6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(ground).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    for _ in range(6):
        canvas.line(rng.integers(0, WIDTH, 4).tolist(), fill=tuple(rng.integers(20, 150, 3).tolist()))

    objects: list[tuple[str, Box]] = []
    for kind in rng.choice(CLASSES, int(rng.integers(5, 12))).tolist():
        width, height = random_size(kind, rng)
        x, y = int(rng.integers(WIDTH - width)), int(rng.integers(HEIGHT - height))
        if all(apart((x, y, width, height), other) for _, other in objects):
            color = tuple(round(255 * v) for v in colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.7), 1))
            shape = canvas.ellipse if kind in ("disc", "spark") else canvas.rectangle
            shape((x, y, x + width - 1, y + height - 1), fill=color)
            objects.append((kind, (x, y, width, height)))
    noisy = np.asarray(image) + rng.normal(0, 6, (HEIGHT, WIDTH, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects


def draw_dataset(root: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in SPLITS.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        images, annotations = [], []
        for number in range(count):
            image, objects = draw_scene(rng)
            image.save(root / split / f"{number:03}.jpg", quality=92)
            images.append({"id": number, "file_name": f"{number:03}.jpg", "height": HEIGHT, "width": WIDTH})
            annotations += [
                {"image_id": number, "category_id": CLASSES.index(kind) + 1, "bbox": box}
                for kind, box in objects
            ]
        document = {
            "images": images,
            "annotations": [row | {"id": number} for number, row in enumerate(annotations, start=1)],
            "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES, start=1)],
        }
        (root / f"instances_{split}.json").write_text(json.dumps(document))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    draw_dataset(parser.parse_args().folder)
