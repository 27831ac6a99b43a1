from itertools import product

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from frcnn.structures.geometry import IDENTITY, GeometricTransform
from frcnn.structures.shapes import Corners, Mask, Polygons

POINTS = np.array([[1.0, 2], [7, 3], [-4, 11]])
TRANSFORMS = [
    IDENTITY,
    GeometricTransform.crop_and_resize((3, 5, 13, 45), (10, 30)),
    GeometricTransform.flip((20, 50), horizontal=True, vertical=False),
    GeometricTransform.exif_rotation(6, (20, 50)),
    GeometricTransform(swap_axes=True, origin=(1, 2), scale=(-3, -0.5), offset=(7, -9)),
]


def test_a_crop_and_a_flip_by_hand():
    crop = GeometricTransform.crop_and_resize(window=(10, 20, 30, 60), size=(10, 40))
    assert crop.move_boxes(np.array([[10, 20, 15, 60]])).tolist() == [[0, 0, 10, 10]]
    assert crop.area_factor == 0.5
    box = np.array([1, 2, 5, 9])
    assert GeometricTransform.flip((10, 20), True, False).move_boxes(box).tolist() == [15, 2, 19, 9]
    assert GeometricTransform.flip((10, 20), False, True).move_boxes(box).tolist() == [1, 1, 5, 8]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_exif_rotation_moves_a_box_as_pillow_moves_its_pixels(orientation):
    box, stored = (2, 1, 7, 4), Image.new("L", (20, 12))
    stored.paste(255, box)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(stored)
    assert (upright.getbbox() == box) == (orientation == 1)
    rotation = GeometricTransform.exif_rotation(orientation, upright.size[::-1])
    assert tuple(rotation.move_boxes(np.array(box))) == upright.getbbox()
    assert rotation.mirrors == (orientation in (2, 4, 5, 7))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_inverse_undoes_a_transform(transform):
    np.testing.assert_allclose(transform.inverse().move_points(transform.move_points(POINTS)), POINTS)


@pytest.mark.parametrize(("first", "second"), list(product(TRANSFORMS, repeat=2)))
def test_a_composition_equals_its_two_steps(first, second):
    expected = second.move_points(first.move_points(POINTS))
    np.testing.assert_allclose(first.then(second).move_points(POINTS), expected, atol=1e-12)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_shape_moves_with_its_box_and_corners_stay_clockwise(transform):
    box, outline = np.array([1.0, 2, 7, 5]), np.array([[1.0, 2], [7, 2], [7, 5], [1, 5]])
    corners = Corners(outline).transformed(transform).points
    polygons = Polygons((outline[:3], outline[1:])).transformed(transform)
    mask = Mask({"size": [3, 6], "counts": [0, 18]}, GeometricTransform(offset=(1, 2))).transformed(transform)

    for points in (corners, *polygons.parts, mask.placement.move_points(np.array([[0, 0], [6, 3]]))):
        np.testing.assert_allclose([*points.min(0), *points.max(0)], transform.move_boxes(box))
    x, y = corners.T
    clockwise_area = (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2  # positive, as y points down
    assert clockwise_area == pytest.approx(18 * transform.area_factor)
