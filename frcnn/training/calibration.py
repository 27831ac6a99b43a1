"""Measuring a pretrained backbone's channels on the training images, for `model.normalise`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.config.input import Input
from frcnn.data.images.decoding import record_pixels
from frcnn.data.loader.transforms import inference_samples, sample_pixels
from frcnn.data.records import Record
from frcnn.models.cell_norm import CellNorm
from frcnn.models.detector import Detector

IMAGES, SIDE = 12, 320  # the number of images measured, and the side of the crop from each, in input pixels


@torch.no_grad()
def calibrate(model: Detector, records: Sequence[Record], config: Input) -> None:
    """Set the backbone's `CellNorm` layers, if it has any, from its features on a few training images."""
    if norms := model.backbone.norms:
        crops = (_centre_crop(record, config) for record in records[:: -(-len(records) // IMAGES)])
        maps = [model.eval().backbone(*crop) for crop in crops]
        for stride, norm in norms.items():
            assert isinstance(norm, CellNorm)
            norm.calibrate(torch.cat([each[int(stride)][0].flatten(1).T for each in maps]))
        model.train()


def _centre_crop(record: Record, config: Input) -> tuple[Tensor, Tensor]:
    """Return the centre of a resized image as a padded batch of one, and its size without the padding."""
    samples = inference_samples([record], config)
    pixels = sample_pixels(samples[len(samples) // 2], record_pixels(record))
    top, left = (max(0, side - SIDE) // 2 for side in pixels.shape[:2])
    crop = pixels[top : top + SIDE, left : left + SIDE]
    height, width = crop.shape[:2]
    padding = (0, 0, 0, -width % config.pad_multiple, 0, -height % config.pad_multiple)
    return F.pad(crop, padding)[None], torch.tensor([[height, width]])
