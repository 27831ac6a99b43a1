import pytest
import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.config.anchors import Anchors


def test_the_papers_nine_anchors_on_a_38_by_38_map():
    grid = grid_for_image(Anchors(strides=[16], sizes=[128, 256, 512]), 600, 600)
    assert len(grid.boxes) == 12996


def test_a_ratio_is_height_over_width_and_keeps_the_area():
    grid = grid_for_image(Anchors(strides=[8], scales=[4], ratios=[4], center_offset=0.5), 8, 16)
    assert grid.boxes.tolist() == [[-4, -28, 12, 36], [4, -28, 20, 36]]


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"scales": [8]}, [[32], [64], [128], [256], [512]]),
        ({"scales": [4], "strides": [4, 8]}, [[16], [32]]),
        ({"sizes": [10, [20, 30]], "strides": [4, 8]}, [[10], [20, 30]]),
        ({"scales": [2], "strides": [4, 8], "base_sizes": [5, 7]}, [[10], [14]]),
        ({"scales": [4], "strides": [8], "scales_per_octave": 3}, [[32, 40.317, 50.797]]),
    ],
)
def test_ways_to_give_sizes(config, sizes):
    shapes = Anchors(ratios=[1], **config).level_shapes()
    assert [[round(width, 3) for width, _ in level] for level in shapes] == sizes


def test_locate_finds_the_cell_and_shape_of_every_anchor():
    shapes = [[(4, 6)], [(8, 2), (10, 12), (3, 3)]]
    grid = grid_for_image(Anchors(strides=[4, 8], shapes=shapes), 20, 30)
    located = zip(*(each.tolist() for each in grid.locate(torch.arange(len(grid.boxes)))), strict=True)
    for box, (level, row, column, shape) in zip(grid.boxes.tolist(), located, strict=True):
        (w, h), stride = shapes[level][shape], (4, 8)[level]
        x, y = column * stride, row * stride
        assert box == [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
