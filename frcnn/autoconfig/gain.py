"""Estimating which combination of a model, an input size and a length gives the best AP.

`scripts/fit_planner.py` fits `HALF_GAIN_IMAGES` to the runs in `scripts/planner_runs.yaml`.
"""

import numpy as np

HALF_GAIN_SIDE = 6  # the object side, in pixels, at which the factor for resolution is 1/2
HALF_GAIN_IMAGES = 150  # the number of images at which the factor for learning one class is 1/2


def expected_gain(
    sides: np.ndarray,
    weights: np.ndarray,
    images: float,
    num_classes: int,
    half_gain_images: float = HALF_GAIN_IMAGES,
) -> float:
    """Return a score from 0 to 1 that the planner uses to compare input sizes and training lengths.

    On one dataset, a higher score predicts a higher AP, but the score is not the AP itself. It rises with
    the objects' size and with the number of images trained on, and levels off in both.

    Args:
        sides: Each object's shorter side, in the network's pixels.
        weights: Each object's weight. The weights sum to 1.
        images: The number of images that the run trains on, counting repeats.
        num_classes: The number of classes. More classes need more images.
        half_gain_images: Replaces the fitted constant, to try another value.
    """
    resolution = float(weights @ (sides / (sides + HALF_GAIN_SIDE)))
    return resolution * images / (images + half_gain_images * num_classes**0.25)
