import doctest
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import NO_OBJECTS, Instances
from frcnn.structures.padded import PaddedInstances
from frcnn.structures.shapes import Polygons, shape_column

TRIANGLE = Polygons((np.array([[0.0, 0], [4, 0], [4, 2]]),))
OBJECTS = Instances.labelled(
    np.array([[0.0, 0, 4, 2], [5, 5, 30, 9], [1, 1, 2, 2]]),
    np.array([2, 0, 1]),
    crowd=np.array([False, True, False]),
    shapes=shape_column([TRIANGLE, None, None]),
    ignore_boxes=np.array([[8.0, 0, 40, 3]]),
)


@pytest.mark.parametrize(
    "module",
    [
        "structures.box_coder",
        "structures.geometry",
        "structures.instances",
        "models.build_stages",
        "models.parts",
    ],
)
def test_the_examples_in_the_docstrings(module):
    result = doctest.testmod(import_module(f"frcnn.{module}"))
    assert result.attempted and not result.failed


def test_labelled_objects_get_their_areas_and_flags():
    assert OBJECTS.areas.tolist() == [8, 100, 1]
    assert OBJECTS.usable.all() and OBJECTS.scored.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (np.array([True, False, True]), [0, 2]),
        ([2, 0], [2, 0]),
        (slice(1, None), [1, 2]),
        (-1, [2]),
        ([], []),
    ],
)
def test_indexing_selects_every_field_and_keeps_the_ignored_regions(index, rows):
    selected = OBJECTS[index]
    assert len(selected) == len(rows) and selected.scores is None
    for name, column in OBJECTS.columns().items():
        assert getattr(selected, name).tolist() == [column.tolist()[row] for row in rows]
    assert selected.ignore_boxes.tolist() == [[8, 0, 40, 3]]


def test_a_transform_moves_boxes_areas_shapes_and_ignored_regions():
    moved = OBJECTS.transformed(GeometricTransform(scale=(-2, 1), offset=(100, 0)))
    assert moved.boxes[0].tolist() == [92, 0, 100, 2] and moved.areas.tolist() == [16, 200, 2]
    assert moved.shapes[0].parts[0].tolist() == [[100, 0], [92, 0], [92, 2]] and moved.shapes[1] is None
    assert moved.ignore_boxes.tolist() == [[20, 0, 84, 3]]


def test_clipping_cuts_boxes_and_ignored_regions():
    clipped = OBJECTS.clipped((1, 0, 20, 8))
    assert clipped.boxes[:2].tolist() == [[1, 0, 4, 2], [5, 5, 20, 8]]
    assert clipped.ignore_boxes.tolist() == [[8, 0, 20, 3]]


def test_objects_with_and_without_shapes_can_be_joined():
    joined = Instances.concatenate([OBJECTS[1:2].replace(shapes=None), NO_OBJECTS, OBJECTS[:1]])
    assert (joined.labels.tolist(), joined.shapes.tolist()) == ([0, 2], [None, TRIANGLE])
    assert len(joined.ignore_boxes) == 2


def test_stacking_pads_to_float32_tensors_and_unstacking_removes_the_padding():
    batch = PaddedInstances.stack([NO_OBJECTS, OBJECTS, OBJECTS[:1]])
    assert batch.valid.tolist() == [[False] * 3, [True] * 3, [True, False, False]]
    assert batch.boxes.dtype == batch.ignore_boxes.dtype == torch.float32
    assert batch.ignore_boxes[:2].tolist() == [[[0, 0, 0, 0]], [[8, 0, 40, 3]]]
    assert [each.labels.tolist() for each in batch.unstack()] == [[], [2, 0, 1], [2]]
    assert batch.unstack()[1].boxes.tolist() == OBJECTS.boxes.tolist()


def test_a_batch_with_no_objects_still_has_one_slot():
    batch = PaddedInstances.stack([NO_OBJECTS])
    assert (batch.valid.tolist(), batch.ignore_boxes.shape) == ([[False]], (1, 0, 4))


def test_taking_and_padding_keep_each_objects_fields_together():
    batch, index = PaddedInstances.stack([OBJECTS, OBJECTS[:1]]), torch.tensor([[2, 0], [0, 1]])
    taken = batch.take(index)
    assert (taken.labels.tolist(), taken.valid.tolist()) == ([[1, 2], [2, 0]], [[True, True], [True, False]])
    assert taken.boxes[0].tolist() == [[1, 1, 2, 2], [0, 0, 4, 2]]
    assert batch.take(index, valid=index > 1).valid.tolist() == [[True, False], [False, False]]

    padded = batch.padded_to(5, ignored_regions=2)
    assert padded.valid.sum(1).tolist() == [3, 1] and torch.equal(padded.boxes[:, :3], batch.boxes)
    assert (padded.boxes.shape, padded.ignore_boxes.shape) == ((2, 5, 4), (2, 2, 4))
    assert batch.padded_to(1).boxes.shape == (2, 3, 4)
    assert tree_map(lambda tensor: tensor[1:], batch).labels.tolist() == [[2, 0, 0]]


def test_each_region_gives_one_detection_for_each_class():
    boxes, scores = torch.arange(16.0).view(1, 2, 2, 4), torch.tensor([[[1.0, 2], [3, 4]]])
    found = PaddedInstances.for_each_class(boxes, scores, torch.tensor([[False, True]]))
    (image,) = found.unstack()
    assert (image.labels.tolist(), image.scores.tolist(), image.boxes[:, 0].tolist()) == (
        [0, 1],
        [3, 4],
        [8, 12],
    )
