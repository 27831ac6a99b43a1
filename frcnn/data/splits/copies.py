"""Finds copies: images that are the same picture, perhaps re-saved, resized, mirrored or turned grey.

docs/leaks.md gives the rules and their limits.
"""

from collections import defaultdict

import numpy as np

from frcnn.data.splits.nearest import near_pairs, select_pairs
from frcnn.data.splits.signatures import COARSE, FINE

# Re-saving or resizing may change a cell of each thumbnail by this many levels.
TOLERANCES = {"luma": 6, "chroma": 4, "fine_luma": 12, "fine_chroma": 20}
SAME_GRAIN = 0.9  # A JPEG that is saved again with the same tables keeps at least this share of its pixels.
SAME_BOX_IOU = 0.5
MOST_VERSIONS = 4  # An image that matches more different pictures than this shows a still scene.
AUGMENTED_CORRELATION = 0.55  # between the coarse thumbnails of two augmented versions of one photograph


def copy_pairs(signatures: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return `[P, 2]` indices: an image of `signatures`, and an image of `known` that is the same picture."""
    by_content = defaultdict(list)
    for index in np.flatnonzero(known["checksum"]).tolist():
        by_content[_content(known[index])].append(index)
    pairs = []
    for index, signature in enumerate(signatures):
        twins = by_content.get(_content(signature), [])
        pairs += [(index, twin) for twin in twins]
        del twins[1:]  # Each known image is paired now, so one is enough for later images.

    vectors, radius = _search_vectors(known), COARSE * TOLERANCES["luma"]
    direct = near_pairs(_search_vectors(signatures), vectors, radius)
    direct = _without_still_scenes(select_pairs(direct, _look_the_same, signatures, known), known)
    direct = select_pairs(direct, _are_one_exposure, signatures, known)

    # On a plain or symmetric ground, a mirror image may be another picture, with its objects elsewhere.
    mirrored = _mirrored(signatures)
    is_asymmetric = (_difference(signatures, mirrored, "luma") > TOLERANCES["luma"]).mean(1) > 0.25
    flipped = near_pairs(_search_vectors(mirrored), vectors, radius)
    flipped = select_pairs(flipped[is_asymmetric[flipped[:, 0]]], _look_the_same, mirrored, known)
    return np.unique(np.concatenate([np.array(pairs, int).reshape(-1, 2), direct, flipped]), axis=0)


def look_augmented(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether most pairs of signatures could be flipped, turned or brightened versions of each other.

    This is too loose to find such pairs. It only confirms pairs that their file names suggest.
    """

    def standardised(luma: np.ndarray) -> np.ndarray:
        centred = luma - luma.mean(axis=(1, 2), keepdims=True)
        return centred / np.linalg.norm(centred, axis=(1, 2), keepdims=True).clip(min=1e-6)

    first, second = standardised(a["luma"]), standardised(b["luma"])
    views = [np.rot90(each, turns, (1, 2)) for each in (second, second[:, ::-1]) for turns in range(4)]
    correlations = np.max([(first * view).sum(axis=(1, 2)) for view in views], axis=0)
    return bool(np.median(correlations) >= AUGMENTED_CORRELATION)


def _content(signature: np.void) -> tuple[int, bytes]:
    return int(signature["checksum"]), signature["luma"].tobytes()


def _search_vectors(signatures: np.ndarray) -> np.ndarray:
    """Return a vector for each image, to search for copies with: its small thumbnail and its first box.

    The box tells apart images that have the same background.
    """
    luma = signatures["luma"].reshape(-1, COARSE**2) - np.float32(128)
    weights = np.where(_objects_show(signatures), 24, 512).astype(np.float32)  # Tiny objects do not show.
    return np.hstack([luma, weights[:, None] * signatures["boxes"][:, 0] / 65535])


def _look_the_same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return for each pair whether the images differ no more than re-saving or resizing would explain."""
    largest = {field: _difference(a, b, field).max(1) for field in TOLERANCES}
    # Format 2 has no fine thumbnail, and a grey copy has no colours to compare.
    has_fine, has_color = b["encoding"] > 0, ~(_is_grey(a) | _is_grey(b))
    compared = {"luma": True, "chroma": has_color, "fine_luma": has_fine, "fine_chroma": has_fine & has_color}
    distance = np.max([compared[key] * largest[key] / TOLERANCES[key] for key in TOLERANCES], axis=0)

    # Without objects in the same places as further evidence, the thumbnails must show enough by themselves.
    has_content = has_fine & (np.ptp(b["luma"], axis=(1, 2)) > 4 * largest["luma"] + 2)
    same_labels = _boxes_agree(a, b) & ((a["objects"] > 0) | has_content)
    relabelled = has_content & _objects_show(a) & _objects_show(b)
    return (same_labels & (distance <= 1)) | (relabelled & (distance <= 0.5))


def _are_one_exposure(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return for each pair whether the two files can come from the same photograph.

    Two files with the same size and encoding but different pixel noise are separate shots of one camera.
    """
    same_grain = a["grain"].any(axis=(1, 2)) & ((_difference(a, b, "grain") == 0).mean(1) >= SAME_GRAIN)
    return (a["encoding"] != b["encoding"]) | same_grain


def _without_still_scenes(pairs: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the `pairs` without the images that match several separate shots of one camera.

    Such an image is probably another shot of the same scene, and not a copy. The shots are recognised by
    their pixel noise or, if the camera varies its encoding, by their number.
    """
    versions = np.unique(np.stack([pairs[:, 0], known["checksum"][pairs[:, 1]]], axis=1), axis=0)
    pairs = pairs[np.bincount(versions[:, 0])[pairs[:, 0]] <= MOST_VERSIONS]
    pairs = pairs[np.lexsort([known["encoding"][pairs[:, 1]], pairs[:, 0]])]
    neighbours = np.stack([pairs[:-1, 1], pairs[1:, 1]], axis=1)
    same_image = pairs[:-1, 0] == pairs[1:, 0]
    first, second = known[neighbours[same_image, 0]], known[neighbours[same_image, 1]]
    are_shots = (first["checksum"] != second["checksum"]) & ~_are_one_exposure(first, second)
    return pairs[~np.isin(pairs[:, 0], pairs[1:, 0][same_image][are_shots])]


def _difference(a: np.ndarray, b: np.ndarray, field: str) -> np.ndarray:
    """Return `[P, cells]` absolute differences in one field of the signatures."""
    return np.abs(a[field].astype(np.int16) - b[field]).reshape(len(a), np.prod(a[field].shape[1:]))


def _is_grey(signatures: np.ndarray) -> np.ndarray:
    return (signatures["chroma"] == 128).all(axis=(1, 2, 3))


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1)


def _objects_show(signatures: np.ndarray) -> np.ndarray:
    """Return for each image whether every sampled object covers at least one cell of the fine thumbnail."""
    areas = _areas(signatures["boxes"] / 65535)
    return ((areas == 0) | (areas >= 1 / FINE**2)).all(1)


def _boxes_agree(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return for each pair whether the images have equally many objects, and their sampled boxes overlap."""
    boxes, others = a["boxes"].astype(float), b["boxes"].astype(float)
    shared = _areas(np.dstack([np.maximum(boxes, others)[..., :2], np.minimum(boxes, others)[..., 2:]]))
    overlap = shared >= SAME_BOX_IOU * (_areas(boxes) + _areas(others) - shared)
    return (a["objects"] == b["objects"]) & overlap.all(1)


def _mirrored(signatures: np.ndarray) -> np.ndarray:
    """Return the signatures that the images would have after a left-right flip."""
    mirrored = signatures.copy()
    for key in TOLERANCES:
        mirrored[key] = signatures[key][:, :, ::-1]
    is_box = signatures["boxes"].any(2, keepdims=True)
    mirrored["boxes"][..., ::2] = is_box * (65535 - signatures["boxes"][..., 2::-2])
    return mirrored
