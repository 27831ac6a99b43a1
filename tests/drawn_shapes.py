"""Tiny drawn datasets with masks and with rotated boxes.

A scene is `((height, width), [(class, shape), ...])`, as in `helpers.scenes`. The shape is a bool array of
the whole image in `mask_scenes`, and the corners `[4, 2]` in `rotated_scenes`.
"""

import json
import warnings

import numpy as np
from PIL import Image
from pycocotools import mask as codec

from tests.helpers import COLORS, coco_document, scenes, write


def mask_scenes(count, seed=0, prefix="im"):
    """Red objects are ellipses, green ones are rings with a hole, and blue ones are triangles."""

    def drawn(name, box, size):
        x1, y1, x2, y2 = box
        y, x = np.indices(size) + 0.5
        x, y = 2 * (x - x1) / (x2 - x1) - 1, 2 * (y - y1) / (y2 - y1) - 1
        radius = np.hypot(x, y)
        triangle = (x > -1) & (y < 1) & (x <= y)
        return {"red": radius < 1, "green": (radius < 1) & (radius > 0.4), "blue": triangle}[name]

    return {
        image: (size, [(name, drawn(name, box, size)) for name, box in objects])
        for image, (size, objects) in scenes(count, seed, prefix).items()
    }


def rotated_scenes(count, seed=0, prefix="im"):
    """Each image has two rectangles at any angle, which lie inside it and do not touch."""
    rng, made = np.random.default_rng(seed), {}
    for number in range(count):
        height, width = (64, 96) if number % 3 else (96, 64)
        objects = []
        for half in range(2):
            centre = np.array([24 + 48 * half, 32])[:: 1 if width > height else -1] + rng.uniform(-3, 3, 2)
            corners = rectangle(centre, (rng.uniform(26, 36), rng.uniform(10, 16)), rng.uniform(0, 180))
            objects.append((list(COLORS)[(number + half) % 3], corners))
        made[f"{prefix}{number}"] = ((height, width), objects)
    return made


def rectangle(centre, sides, degrees):
    """The corners, clockwise on screen, of a box that is turned clockwise about its centre."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    offsets = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * sides / 2
    return offsets @ np.array([[cos, sin], [-sin, cos]]) + centre


def filled(shape, size):
    """A scene's shape, or any polygon `[P, 2]`, as a bool array of the whole image."""
    if shape.dtype == bool:
        return shape
    return decoded(codec.frPyObjects([shape.ravel().tolist()], *size)[0])


def decoded(rle):
    """COCO's compressed RLE as a bool array, by pycocotools."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its use of NumPy
        return codec.decode(rle).astype(bool)


def box_of(shape):
    """The upright box around a scene's shape."""
    if shape.dtype != bool:
        return [*shape.min(0).tolist(), *shape.max(0).tolist()]
    y, x = shape.nonzero()
    return [int(x.min()), int(y.min()), int(x.max()) + 1, int(y.max()) + 1]


def encoded(pixels):
    """A bool array as COCO's compressed RLE."""
    rle = codec.encode(np.asfortranarray(pixels, np.uint8))
    return {"size": list(pixels.shape), "counts": rle["counts"].decode()}


def write_images(folder, made):
    folder.mkdir(parents=True, exist_ok=True)
    for image, (size, objects) in made.items():
        pixels = np.full((*size, 3), 20, np.uint8)
        for name, shape in objects:
            pixels[filled(shape, size)] = COLORS[name]
        Image.fromarray(pixels).save(folder / f"{image}.png")


def write_shapes(root, **splits):
    """Write scenes of either kind as a COCO dataset, with RLE for masks and polygons for corners.

    Example: `write_shapes(root, train=mask_scenes(8), val=mask_scenes(4, seed=1, prefix="val"))`.
    """
    for split, made in splits.items():
        write_images(root / split, made)
        document = coco_document(
            {
                image: (size, [(name, box_of(each)) for name, each in own])
                for image, (size, own) in made.items()
            }
        )
        shapes = [(shape, size) for size, objects in made.values() for _, shape in objects]
        for row, (shape, size) in zip(document["annotations"], shapes, strict=True):
            row["segmentation"] = encoded(shape) if shape.dtype == bool else [shape.ravel().tolist()]
            row["area"] = int(filled(shape, size).sum())
        write(root / "annotations" / f"instances_{split}.json", json.dumps(document))
    return root


def write_mask_dataset(root, train=8, val=4):
    return write_shapes(root, train=mask_scenes(train), val=mask_scenes(val, seed=1, prefix="val"))


def write_rotated_dataset(root, train=8, val=4):
    return write_shapes(root, train=rotated_scenes(train), val=rotated_scenes(val, seed=1, prefix="val"))
