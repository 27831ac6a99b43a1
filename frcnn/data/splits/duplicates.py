"""Which images count as the same: copies and neighbouring frames. docs/leaks.md gives the rules."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from frcnn.data.discovery.folder import fold, parent, stem
from frcnn.data.records import Record
from frcnn.data.splits.nearest import near_pairs
from frcnn.data.splits.signatures import BOXES, SIDE, relative_boxes, without_thumbnails

NOISE = 4  # levels by which re-saving may move a cell of a thumbnail
FRAME_CHROMA = 24  # and by which the colour may move between frames
COPY_COSINE = 0.8  # of the thumbnails' gradients
# For frames: the least share of gradients that are not flat, with the least cosine. Plain ground proves less.
FRAME_LIMITS = ((0.7, 0.85), (0.55, 0.93))
VISIBLE_AREA = 0.25 / SIDE**2  # the share of the image from which an object shows in the thumbnail
IOU_OF_FEW, IOU_OF_MANY = 0.7, 0.5  # one or two boxes coincide by chance more easily than three
CHUNK = 1 << 15

AUGMENTED = re.compile(r"(.+)\.rf\.\w{16,}")  # Roboflow's exports
FRAME = re.compile(r"(.*(?:frame|mp4|mov|avi|mkv|webm))[\W_]*\d+(?:_(?:jpe?g|png))*")


class Images(NamedTuple):
    records: Sequence[Record]
    signatures: np.ndarray

    def subset(self, indices: Iterable[int]) -> "Images":
        chosen = list(indices)
        return Images([self.records[index] for index in chosen], self.signatures[chosen])

    def without(self, indices: Iterable[int]) -> "Images":
        return self.subset(sorted(set(range(len(self.records))).difference(indices)))


def matching_pairs(images: Images, known: np.ndarray) -> list[tuple[int, int]]:
    """Indices of images, and of known signatures that they match. An image gets its nearest few."""
    exact = {_content(each): index for index, each in enumerate(known) if each["checksum"]}
    forms = images.signatures, without_thumbnails(images.signatures)
    pairs = [(i, exact[key]) for form in forms for i, key in enumerate(map(_content, form)) if key in exact]
    known_gradients, known_layouts = _gradients(known)[0], _layouts(known)
    for mirrored in (False, True):
        signatures = _mirror(images.signatures) if mirrored else images.signatures
        candidates = np.concatenate(
            [
                near_pairs(_gradients(signatures)[0], known_gradients, (2 - 2 * COPY_COSINE) ** 0.5, trees=6),
                near_pairs(_layouts(signatures), known_layouts, 1.0, trees=3),
            ]
        )
        candidates = np.stack(np.divmod(np.unique(candidates @ [len(known), 1]), max(1, len(known))), axis=1)
        for first in range(0, len(candidates), CHUNK):
            rows, columns = candidates[first : first + CHUNK].T
            same = are_same([images.records[row] for row in rows], signatures[rows], known[columns], mirrored)
            pairs += zip(rows[same].tolist(), columns[same].tolist(), strict=True)
    return pairs


def matches(images: Images, known: np.ndarray) -> dict[int, int]:
    """For each image that matches a known signature, one such signature."""
    return dict(reversed(matching_pairs(images, known)))


def are_same(records: Sequence[Record], a: np.ndarray, b: np.ndarray, mirrored: bool = False) -> np.ndarray:
    """`[P]`, for pairs of signatures. `a` are those of `records`, or of their mirror images."""
    (gradients_a, texture_a), (gradients_b, texture_b) = _gradients(a), _gradients(b)
    cosine = (gradients_a * gradients_b).sum(1)
    luma, chroma = (
        np.abs(a[key].astype(np.int16) - b[key]).reshape(len(a), -1).max(1) for key in ("luma", "chroma")
    )
    chroma *= ~(_is_grey(a) | _is_grey(b))  # an export may have dropped the colour
    valid = (a["checksum"] > 0) & (b["checksum"] > 0)
    copy = valid & (luma <= NOISE) & (chroma <= NOISE)
    texture = np.minimum(texture_a, texture_b)
    alike = np.any([(texture >= share) & (cosine >= least) for share, least in FRAME_LIMITS], axis=0)
    frame = valid & alike & (chroma <= FRAME_CHROMA)
    # Equal thumbnails settle it unless they miss the objects. Otherwise the boxes must agree too.
    same = copy & (cosine >= COPY_COSINE) & _shows_objects(a) & _shows_objects(b)
    counts = np.stack([a["objects"], b["objects"]]).astype(int)
    same |= frame & (counts.max(0) == 0)
    undecided = np.flatnonzero((copy | frame) & ~same & (2 * counts.min(0) > counts.max(0)))
    same[undecided] = _boxes_agree([records[i] for i in undecided.tolist()], b[undecided], mirrored)
    return same


def source_name(record: Record) -> str | None:
    """The photograph that a file's name says it is an augmented copy of."""
    found = AUGMENTED.fullmatch(stem(record.path or ""))
    return found[1] if found else None


def groups(images: Images) -> list[list[int]]:
    """Images that belong on one side of a holdout, by their pixels or by their names."""
    roots = list(range(len(images.records)))

    def root(index: int) -> int:
        while roots[index] != index:
            roots[index] = roots[roots[index]]
            index = roots[index]
        return index

    links = matching_pairs(images, images.signatures)
    first: dict[Hashable, int] = {}
    for index, record in enumerate(images.records):
        links += [
            (index, first.setdefault(key, index)) for key in (source_name(record), _clip(record)) if key
        ]
    for one, other in links:
        roots[root(one)] = root(other)
    members: dict[int, list[int]] = {}
    for index in range(len(roots)):
        members.setdefault(root(index), []).append(index)
    return list(members.values())


def _clip(record: Record) -> tuple[str, str] | None:
    path = record.path or ""
    found = FRAME.fullmatch(fold(source_name(record) or stem(path)))
    return (parent(path), found[1]) if found else None


def _content(signature: np.void) -> tuple[int, bytes]:
    return int(signature["checksum"]), signature["luma"].tobytes()


def _gradients(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Unit vectors in which a strong edge counts little more than a faint one, and the share not flat."""
    luma = signatures["luma"].astype(np.float32)
    steps = np.hstack([np.diff(luma, axis=axis).reshape(-1, SIDE * (SIDE - 1)) for axis in (1, 2)])
    texture = (np.abs(steps) >= 2).mean(1)
    steps /= np.abs(steps) + 2
    return steps / np.linalg.norm(steps, axis=1, keepdims=True).clip(min=1e-6), texture


def _layouts(signatures: np.ndarray) -> np.ndarray:
    """Coarse colours and the first box, to find copies whose gradients are faint or shared by all images."""
    luma = signatures["luma"].reshape(-1, 4, SIDE // 4, 4, SIDE // 4).mean((2, 4), dtype=np.float32)
    colors = np.hstack([luma.reshape(-1, 16), signatures["chroma"].reshape(-1, 32)])
    return np.hstack([colors / 64 - 2, signatures["boxes"][:, 0] / np.float32(4096) - 8])


def _mirror(signatures: np.ndarray) -> np.ndarray:
    mirrored = signatures.copy()
    for key in ("luma", "chroma"):
        mirrored[key] = signatures[key][:, :, ::-1]
    mirrored["boxes"][..., ::2] = 65535 - signatures["boxes"][..., 2::-2]
    return mirrored


def _is_grey(signatures: np.ndarray) -> np.ndarray:
    return (signatures["chroma"] == 128).all(axis=(1, 2, 3))


def _shows_objects(signatures: np.ndarray) -> np.ndarray:
    boxes = signatures["boxes"] / 65535
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(2)
    return (areas.max(1) >= VISIBLE_AREA) | (signatures["objects"] == 0)


def _boxes_agree(records: Sequence[Record], known: np.ndarray, mirrored: bool) -> np.ndarray:
    """Whether each record has objects where its known signature's sample of boxes lies."""
    if not records:
        return np.zeros(0, bool)
    once = {id(record): record for record in records}
    by_record = {key: relative_boxes(record) for key, record in once.items()}
    own = [by_record[id(record)] for record in records]
    lengths = np.array([len(boxes) for boxes in own])
    a, b = np.concatenate(own)[:, None], (known["boxes"] / np.float32(65535)).repeat(lengths, axis=0)
    if mirrored:
        a[..., ::2] = 1 - a[..., 2::-2]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(2)
    union = (a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2) - shared
    best = np.maximum.reduceat(shared / union.clip(min=1e-12), lengths.cumsum() - lengths)
    sampled = known["objects"].clip(max=BOXES)
    return best.sum(1) / sampled >= np.where(sampled > 2, IOU_OF_MANY, IOU_OF_FEW)
