"""An image as a caller gives it: a path, a PIL image, an array or a tensor."""

from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from frcnn.config.input import Input
from frcnn.data.images import MAX_PIXELS, VIDEO_SUFFIXES, read_header, read_image, to_rgb
from frcnn.data.problems import BadFile
from frcnn.errors import UserError

Picture = str | PathLike[str] | np.ndarray | Image.Image


def as_pixels(image: object, config: Input) -> np.ndarray:
    """`[H, W, 3]` uint8 RGB, upright, just as training would read the image from a file."""
    if isinstance(image, str | PathLike):
        path = str(Path(image).expanduser())
        if Path(path).suffix.lower() in VIDEO_SUFFIXES:
            raise UserError(f"{path} is a video. Give its frames, or use `frcnn predict`.")
        try:
            return read_image(path, read_header(path).orientation)
        except BadFile as error:
            raise UserError(f"{path}: {error.cause}.") from error
    if isinstance(image, Image.Image):
        try:
            upright = ImageOps.exif_transpose(image)
        except OSError as error:
            raise UserError(f"The image cannot be read ({error}).") from error
        image = upright if upright.mode.startswith(("I", "F")) else upright.convert("RGBA")
    array = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)  # channels first, as PyTorch has them
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size or array[0, 0].size > 4:
        raise UserError(
            f"An image is a path, a PIL image or an RGB array [H, W, 3], but this {type(image).__name__} has "
            f"the shape {list(array.shape)}. Open encoded bytes with PIL, and give several as a list."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UserError(
            f"The image is over the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into parts."
        )
    if array.dtype.kind == "f" and array.min() < -0.25 * array.max() and array.min() < -0.1:
        raise UserError("The image has negative values, so it looks normalised. Give 0 to 1, or 0 to 255.")
    return to_rgb(array.astype(np.float32) if array.dtype == bool else array)
