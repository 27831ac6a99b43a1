"""Finds look-alikes: images of one scene, from a fixed camera or from one that has moved a little.

Pixels cannot tell neighbouring frames from separate shots, so look-alikes are counted and never removed.
"""

import numpy as np
import torch

from frcnn.data.splits.nearest import linked_groups, near_pairs, select_pairs
from frcnn.data.splits.signatures import COARSE, FINE

SAME_VIEW_COSINE = 0.9  # between the edges of two coarse thumbnails
MOVED_VIEW_CORRELATION = 0.55  # between the edges of two fine thumbnails, where they overlap
MIN_EDGE_ENERGY = 250  # Images with fewer edges, such as a shape on a plain ground, correlate less.
MAX_SHIFT = FINE // 3  # in cells, along each axis
COLOR_DISTANCE = 6  # Moved views are compared if their colour quantiles differ by at most this, on average.


def look_alike_pairs(signatures: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return `[P, 2]` indices: an image of `signatures`, and an image of `known` of the same scene."""
    same_view = near_pairs(_edge_vectors(signatures), _edge_vectors(known), (2 - 2 * SAME_VIEW_COSINE) ** 0.5)
    same_view = same_view[signatures["checksum"][same_view[:, 0]] > 0]
    # Each further tree would add candidates, and testing a candidate is the slow part.
    same_colors = near_pairs(_color_vectors(signatures), _color_vectors(known), COLOR_DISTANCE, trees=1)
    candidates = np.concatenate([same_colors, _sequence_neighbours(signatures, known)])
    if signatures is known:
        candidates = np.unique(np.sort(candidates[candidates[:, 0] != candidates[:, 1]]), axis=0)
    return np.concatenate([same_view, select_pairs(candidates, views_overlap, signatures, known)])


def look_alike_groups(signatures: np.ndarray) -> list[list[int]]:
    """Return the indices of all the images, in groups that chains of look-alikes connect."""
    return linked_groups(len(signatures), look_alike_pairs(signatures, signatures).tolist())


def views_overlap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return for each pair of signatures whether some shift makes the edges of the two images line up."""
    if not len(a):
        return np.zeros(0, bool)
    side = FINE + MAX_SHIFT  # The padding keeps the FFT from wrapping around.
    edges = [torch.from_numpy(_edges(each["fine_luma"])) for each in (a, b)]
    # A horizon or a wall runs through a whole row or column, and would match in any two images that have one.
    edges = [each - each.mean(2, keepdim=True) for each in edges]
    edges = [each - each.mean(3, keepdim=True) for each in edges]
    first, second = (torch.fft.rfft2(each, (side, side)) for each in edges)
    shifts = torch.arange(-MAX_SHIFT, MAX_SHIFT + 1)
    products = torch.fft.irfft2((first * second.conj()).sum(1))[:, shifts[:, None], shifts]
    overlap = 1 - shifts.abs() / (FINE - 1)
    norms = edges[0].flatten(1).norm(dim=1) * edges[1].flatten(1).norm(dim=1)
    best = (products / (overlap[:, None] * overlap)).amax((1, 2)) / norms.clamp(min=MIN_EDGE_ENERGY)
    return best.numpy() >= MOVED_VIEW_CORRELATION


def _edges(luma: np.ndarray) -> np.ndarray:
    """Return `[N, 2, side - 1, side - 1]` gradients, compressed so that faint edges count too."""
    luma = luma.astype(np.float32)
    steps = np.stack([luma[:, 1:, :-1], luma[:, :-1, 1:]], axis=1) - luma[:, None, :-1, :-1]
    return steps / (np.abs(steps) + 2)


def _edge_vectors(signatures: np.ndarray) -> np.ndarray:
    edges = _edges(signatures["luma"]).reshape(-1, 2 * (COARSE - 1) ** 2)
    return edges / np.linalg.norm(edges, axis=1, keepdims=True).clip(min=1e-6)


def _color_vectors(signatures: np.ndarray) -> np.ndarray:
    """Return quantiles of the colours, which change little when the camera moves."""
    channels = np.concatenate([signatures["luma"][..., None], signatures["fine_chroma"]], axis=3)
    quantiles = np.sort(channels.reshape(-1, COARSE**2, 3), axis=1)[:, 9::18].reshape(-1, 24)
    return (quantiles - np.float32(128)) / np.float32(24**0.5)


def _sequence_neighbours(signatures: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Pair each numbered image with the known images just before and after it in its sequence."""
    order = known["place"].argsort()
    ranks = np.searchsorted(known["place"][order], signatures["place"])[:, None] + np.arange(-1, 2)
    rows, columns = np.nonzero((ranks >= 0) & (ranks < len(known)))
    pairs = np.stack([rows, order[ranks[rows, columns]]], axis=1)
    own, other = signatures["place"][pairs[:, 0]] >> 32, known["place"][pairs[:, 1]] >> 32
    return pairs[(own > 0) & (own == other)]
