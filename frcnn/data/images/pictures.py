"""Reading an image that a caller gives as a path, a PIL image, an array or a tensor."""

from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor, bfloat16

from frcnn.config.input import Input
from frcnn.data.images.decoding import VIDEO_SUFFIXES, read_header, read_values
from frcnn.data.images.limits import CUT_UP, MAX_PIXELS, OVER_THE_LIMIT, TooLarge
from frcnn.data.images.pixels import to_rgb
from frcnn.data.problems import BadFile
from frcnn.utils.errors import UserError

Picture = str | PathLike[str] | np.ndarray | Image.Image
MOST_MISSING = 0.1  # a truncated JPEG is refused if it lacks more than this share of its pixels


def as_pixels(image: object, config: Input) -> np.ndarray:
    """Return the image as upright `[H, W, 3]` uint8 RGB, exactly as training would read it from a file."""
    is_path = isinstance(image, str | PathLike)
    name = str(Path(str(image)).expanduser()) if is_path else "The image"
    try:
        values = _file_values(name) if is_path else _array_values(image, config)
        pixels = to_rgb(values, config.fixed_range)
    except BadFile as error:
        raise UserError(f"{name}: {error.cause}. {_fix(error)}") from error
    except MemoryError as error:
        raise UserError(f"{name} is too large for this machine's free memory. {CUT_UP}") from error
    if config.fixed_range and values.dtype != np.uint8:
        black, white = config.fixed_range
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if low < high and (high < black - (white - black) or low > white + (white - black)):
            raise UserError(
                f"{name} has values from {low:g} to {high:g}, but the model takes {black:g} as black and "
                f"{white:g} as white. Convert it to the training images' scale, or set input.pixel_range."
            )
    return pixels


def as_values(image: object, config: Input) -> np.ndarray:
    """Return the upright image in its own type and range, without scaling it to 8 bits."""
    if not isinstance(image, str | PathLike):
        return _array_values(image, config)
    try:
        return _file_values(str(Path(image).expanduser()))
    except BadFile as error:
        raise UserError(f"{image}: {error.cause}. {_fix(error)}") from error


def _fix(error: BadFile) -> str:
    """Return the advice for an image that has no labels. Most errors' own advice is about datasets."""
    return error.fix if isinstance(error, TooLarge) else "Check the path, or replace the file."


def _file_values(path: str) -> np.ndarray:
    if Path(path).suffix.lower() in VIDEO_SUFFIXES:
        raise UserError(f"{path} is a video. Give the detector a video by itself, and not in a list.")
    header = read_header(path)
    x1, y1, x2, y2 = header.missing or (0, 0, 0, 0)
    if (x2 - x1) * (y2 - y1) > MOST_MISSING * header.height * header.width:
        raise BadFile("unreadable image (cut short)", "Replace it.")
    return read_values(path, header.orientation)


def _array_values(image: object, config: Input) -> np.ndarray:
    if isinstance(image, Image.Image):
        try:
            upright = ImageOps.exif_transpose(image)
        except OSError as error:
            raise UserError(f"The image cannot be read ({error}).") from error
        image = upright if upright.mode.startswith(("I", "F")) else upright.convert("RGBA")
    if isinstance(image, Tensor) and image.dtype == bfloat16:  # which NumPy lacks
        image = image.float()
    array = image.numpy(force=True) if isinstance(image, Tensor) else np.asarray(image)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)  # channels first, as PyTorch has them
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size or array[0, 0].size > 4:
        raise UserError(
            f"An image is a path, a PIL image or an RGB array [H, W, 3], but this {type(image).__name__} has "
            f"the shape {list(array.shape)}. Open encoded bytes with PIL, and give several images as a list."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise UserError(f"The image {OVER_THE_LIMIT}. {CUT_UP}")
    if array.dtype.kind == "f" and not config.fixed_range and array.min() < min(-0.25 * array.max(), -0.1):
        raise UserError(
            "The image has negative values, so it looks normalised. Give values from 0 to 1, or 0 to 255."
        )
    return array * np.uint8(255) if array.dtype == bool else array
