import numpy as np
import pytest

from frcnn.predict.drawing import class_color, draw_objects
from frcnn.structures.instances import Instances
from frcnn.structures.masks import EMPTY_MASK, mask_from_pixels
from frcnn.structures.shapes import shape_column

BLACK = np.zeros((200, 400, 3), np.uint8)


def objects(boxes, **fields):
    return Instances(boxes=np.array(boxes, float), labels=np.zeros(len(boxes), int), **fields)


def drawn(found, captions=None, long_side=400):
    return np.asarray(draw_objects(BLACK, found, captions, long_side))


@pytest.mark.parametrize("zoom", [1, 2])
def test_a_mask_is_tinted_in_its_own_pixels_and_its_hole_stays_clear(zoom):
    ring = np.zeros((200, 400), bool)
    ring[20:60, 30:90], ring[30:40, 50:70] = True, False
    found = objects([[10, 10, 100, 70]] * 2, shapes=shape_column([mask_from_pixels(ring), EMPTY_MASK]))
    inside_the_box = np.s_[15 * zoom : 65 * zoom, 15 * zoom : 95 * zoom]
    changed = drawn(found, long_side=400 * zoom).any(2)
    assert (changed == ring.repeat(zoom, 0).repeat(zoom, 1))[inside_the_box].all()
    assert not BLACK.any()


def test_a_training_target_is_drawn_only_for_an_object_that_has_a_mask():
    targets = {"box_masks": np.full((2, 8, 8), 255, np.uint8), "has_mask": np.array([True, False])}
    picture = drawn(objects([[10, 10, 50, 50], [110, 10, 150, 50]], **targets))
    assert picture[30, 30].any() and not picture[30, 130].any()


def test_a_rotated_box_is_drawn_instead_of_its_upright_box():
    diamond = np.array([[[100.0, 20], [160, 80], [100, 140], [40, 80]]])
    picture = drawn(objects([[40, 20, 160, 140]], corners=diamond))
    assert tuple(picture[50, 130]) == tuple(picture[50, 70]) == class_color(0)
    assert not picture[20:30, 40:50].any()


def test_captions_cover_no_small_object():
    corners = np.random.default_rng(0).uniform((100, 0), (260, 90), (15, 2))
    found = objects([*np.hstack([corners, corners + 9]), [110, 60, 300, 190]])
    captioned = (drawn(found, ["penguin 0.93"] * 16) != drawn(found)).any(2)
    assert captioned.sum() > 3 * 16 * 70
    for x1, y1, x2, y2 in found.boxes[:15].round().astype(int):
        assert not captioned[y1:y2, x1:x2].any()
