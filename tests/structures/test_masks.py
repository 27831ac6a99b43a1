"""Masks, outlines and fitted rectangles, against pycocotools, `grid_sample` and OpenCV."""

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from frcnn.structures.geometry import GeometricTransform
from frcnn.structures.instances import Instances
from frcnn.structures.masks import mask_area, mask_from_pixels, paste, pixel_window, rasterise, to_rle, union
from frcnn.structures.outlines import object_corners, outlines, single_outline, smallest_rectangle
from frcnn.structures.shapes import Corners, Mask, Polygons, shape_column
from tests.drawn_shapes import box_of, encoded, filled, rectangle

SIZE, WHOLE = (40, 50), (0, 0, 50, 40)


def blots(count=30):
    """Masks with holes, islands in holes, and pixels that touch only at a corner."""
    rng = np.random.default_rng(0)
    yield np.ones(SIZE, bool)
    for number in range(count):
        pixels = cv2.resize(rng.random((3 + number, 3 + number)), SIZE[::-1]) > rng.uniform(0.3, 0.6)
        pixels[: number % 3 * 9] = pixels[:, : number % 2 * 20] = False
        if pixels.any():
            yield pixels


def test_a_mask_keeps_its_pixels_whether_it_is_cropped_or_not():
    for pixels in blots():
        for mask in (mask_from_pixels(pixels), Mask(encoded(pixels))):
            assert (rasterise(mask, WHOLE) == pixels).all()
            assert (rasterise(mask, (-3, 10, 30, 45)) == np.pad(pixels, 5)[15:, 2:35]).all()
            assert not rasterise(mask, (60, 60, 70, 70)).any()
            assert to_rle(mask, SIZE) == encoded(pixels)
            assert to_rle(mask, (30, 30)) == encoded(pixels[:30, :30])
            assert (mask_area(mask, SIZE), list(pixel_window(mask, SIZE))) == (pixels.sum(), box_of(pixels))


def test_an_empty_mask_works_everywhere():
    empty = mask_from_pixels(np.zeros((3, 3), bool), 5, 5)
    assert to_rle(union([empty]), SIZE) == encoded(np.zeros(SIZE, bool))
    assert (outlines(empty), single_outline(empty).shape, mask_area(empty, SIZE)) == ([], (0, 2), 0)
    assert not smallest_rectangle(empty).any()


def test_a_huge_image_is_never_made_as_an_array():
    size, mask = (60_000, 60_000), mask_from_pixels(np.eye(3, dtype=bool), 30_000, 59_000)
    whole = Mask(to_rle(mask, size))
    assert (rasterise(whole, pixel_window(whole, size)) == np.eye(3)).all()


@pytest.mark.parametrize("orientation", [2, 3, 5, 6, 8])
def test_a_mask_follows_flips_and_quarter_turns_exactly(orientation):
    pixels = list(blots())[8]
    turned = {
        2: pixels[:, ::-1],
        3: pixels[::-1, ::-1],
        5: pixels.T,
        6: np.rot90(pixels, -1),
        8: np.rot90(pixels),
    }
    size = turned[orientation].shape
    mask = mask_from_pixels(pixels).transformed(GeometricTransform.exif_rotation(orientation, size))
    assert to_rle(mask, size) == encoded(turned[orientation])
    larger = mask.transformed(GeometricTransform(scale=(3, 3)))
    assert to_rle(larger, (3 * size[0], 3 * size[1])) == encoded(
        turned[orientation].repeat(3, 0).repeat(3, 1)
    )


def test_polygons_are_filled_as_pycocotools_fills_them():
    rng = np.random.default_rng(0)
    for _ in range(30):
        parts = tuple(rng.uniform(-10, 60, (2, 5, 2)))
        pixels = filled(parts[0], SIZE) | filled(parts[1], SIZE)
        assert to_rle(Polygons(parts), SIZE) == encoded(pixels)
        assert (rasterise(Polygons(parts), (7, 9, 30, 33)) == pixels[9:33, 7:30]).all()


def test_pasting_samples_as_grid_sample_does():
    rng = np.random.default_rng(0)
    y, x = torch.tensor(np.indices(SIZE) + 0.5)
    for x1, y1, x2, y2 in ((3.3, 4.8, 41.2, 17.1), (-5, -2.5, 8, 60), (10.2, 10.2, 12.9, 11.9)):
        probabilities = rng.random((28, 28))
        grid = torch.stack([(x - x1) / (x2 - x1), (y - y1) / (y2 - y1)], dim=-1) * 2 - 1
        sampled = F.grid_sample(torch.tensor(probabilities)[None, None], grid[None], align_corners=False)
        assert to_rle(paste(probabilities, (x1, y1, x2, y2), SIZE), SIZE) == encoded(
            sampled[0, 0].numpy() >= 0.5
        )
    assert [
        mask_area(paste(np.ones((28, 28)), box, SIZE), SIZE) for box in ((5, 5, 5, 9), (60, 0, 70, 9))
    ] == [0, 0]


def test_a_union_has_the_pixels_of_all_masks():
    several = list(blots())[3:6]
    assert to_rle(union(map(mask_from_pixels, several)), SIZE) == encoded(np.any(several, axis=0))


def test_filling_the_outlines_gives_the_mask_back():
    for pixels in blots():
        mask = mask_from_pixels(pixels)
        parts = outlines(mask)
        assert len(parts) == cv2.connectedComponents(pixels.view(np.uint8))[0] - 1
        assert (sum(filled(part, SIZE) for part in parts) == pixels).all()
        assert (filled(single_outline(mask), SIZE) == pixels).all()


def test_a_tolerance_gives_fewer_vertices():
    disc = np.hypot(*np.indices(SIZE) - 19.5) < 18
    exact, rough = (single_outline(mask_from_pixels(disc), tolerance) for tolerance in (0, 1))
    assert len(rough) < len(exact) / 3
    assert (filled(rough, SIZE) != disc).sum() < 0.06 * disc.sum()


def test_the_smallest_rectangle_agrees_with_opencv():
    rng = np.random.default_rng(0)
    for _ in range(50):
        points = rng.uniform(0, 100, (rng.integers(3, 12), 2)).astype(np.float32)
        corners = smallest_rectangle(points).astype(np.float32)
        assert cv2.contourArea(corners, oriented=True) == pytest.approx(
            np.prod(cv2.minAreaRect(points)[1]), 1e-4
        )
        assert min(cv2.pointPolygonTest(corners, point, True) for point in points.tolist()) > -1e-3


def test_each_kind_of_object_gives_corners():
    turned = rectangle((20, 20), (30, 8), 200)
    shapes = [
        None,
        Corners(turned),
        Polygons((turned[[0, 3, 2, 1]],)),
        mask_from_pixels(np.ones((2, 3)), 1, 2),
    ]
    objects = Instances(boxes=np.tile([1, 2, 4, 4], (4, 1)), labels=np.zeros(4), shapes=shape_column(shapes))
    upright = [[1, 2], [4, 2], [4, 4], [1, 4]]
    np.testing.assert_allclose(object_corners(objects), [upright, turned, turned, upright], atol=1e-6)


def test_a_rotation_composes_and_inverts():
    turn = GeometricTransform.rotation(30, (20, 10))
    both = GeometricTransform.exif_rotation(6, SIZE).then(turn)
    points = rectangle((20, 10), (8, 4), 0)
    np.testing.assert_allclose(turn.move_points(points), rectangle((20, 10), (8, 4), 30))
    np.testing.assert_allclose(turn.move_boxes(np.array([16, 8, 24, 12])), box_of(turn.move_points(points)))
    np.testing.assert_allclose(
        both.move_points(points), turn.move_points(points[:, ::-1] * (-1, 1) + (50, 0))
    )
    np.testing.assert_allclose(both.inverse().move_points(both.move_points(points)), points)
    assert (both.mirrors, both.area_factor) == (False, pytest.approx(1))
