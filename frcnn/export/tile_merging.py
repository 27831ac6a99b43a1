"""Placing tiles and merging their upright boxes, written in ONNX Script.

These functions follow `frcnn.data.loader.tiles` and `frcnn.inference.tile_merging`, which explain the rules.

Shapes: T tiles, M detections in each tile, N detections in all tiles.
"""

from onnx import TensorProto

from frcnn.export.onnx_script import Bool, Floats, Int, Ints, loop_body, op, script
from frcnn.inference.tile_merging import MARGIN_SHARE, MIN_SCORE_SHARE, SAME_OBJECT_IOU

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
BEFORE_ALL, AFTER_ALL = -1e9, 1e9  # positions that lie beyond every image
TO_THE_END = [2**30]  # as the end of a slice


@script
def tiles_along(length: Int, tile: Int, overlap: Int) -> Floats:
    """Return the start and the end of each tile along one axis, and then of its core, as `[tiles, 4]`."""
    side = op.Min(tile, length)
    step = op.Max(side - overlap, 1)
    count = (length - side + step - 1) / step + 1
    starts = op.Cast((length - side) * op.Range(0, count, 1) / op.Max(count - 1, 1), to=FLOAT)
    ends = starts + op.Cast(side, to=FLOAT)
    middles = (op.Pad(starts, [0, 1], AFTER_ALL) + op.Pad(ends, [1, 0], BEFORE_ALL)) * 0.5
    columns = op.Concat(
        starts, ends, op.Slice(middles, [0], [-1]), op.Slice(middles, [1], TO_THE_END), axis=0
    )
    return op.Transpose(op.Reshape(columns, [4, -1]), perm=[1, 0])


@script
def place_tiles(size: Ints, tile: Int, overlap: Int) -> tuple[Floats, Floats]:
    """Return the windows `[T, 4]` and the cores `[T, 4]` of the tiles of an image of `size`, row by row."""
    rows = op.Unsqueeze(tiles_along(op.Gather(size, 0), tile, overlap), [1, 3])
    columns = op.Unsqueeze(tiles_along(op.Gather(size, 1), tile, overlap), [0, 3])
    both = op.Reshape(op.Concat(columns + rows * 0.0, rows + columns * 0.0, axis=3), [-1, 2, 4])
    return op.Gather(both, 0, axis=1), op.Gather(both, 1, axis=1)


@script
def clipped(boxes: Floats, windows: Floats) -> Floats:
    low, high = op.Gather(windows, [0, 1, 0, 1], axis=-1), op.Gather(windows, [2, 3, 2, 3], axis=-1)
    return op.Min(op.Max(boxes, low), high)


@script
def pairwise_iou(first: Floats, second: Floats) -> Floats:
    ax1, ay1, ax2, ay2 = op.Split(first, axis=1, num_outputs=4)
    bx1, by1, bx2, by2 = op.Split(op.Transpose(second, perm=[1, 0]), axis=0, num_outputs=4)
    shared = op.Relu(op.Min(ax2, bx2) - op.Max(ax1, bx1)) * op.Relu(op.Min(ay2, by2) - op.Max(ay1, by1))
    return shared / op.Max((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared, 1e-12)


@script
def greedy_partners(merits: Floats) -> Ints:
    """Pair rows with columns, in order of falling merit. Return each row's column, or -1 for none.

    A row and a column that are each other's best choice would be paired by the usual loop too. Each round
    pairs all of those at once.
    """
    rows = op.Range(0, op.Gather(op.Shape(merits), 0), 1)
    partners, left = rows * 0 - 1, op.Identity(merits)
    has_more = op.ReduceMax(merits, keepdims=0) >= 0.0  # always true
    while has_more:
        left = op.Reshape(op.Cast(left, to=FLOAT), op.Shape(merits))  # tells OpenVINO the type and the rank
        choice, chooser = op.ArgMax(left, axis=1, keepdims=0), op.ArgMax(left, axis=0, keepdims=0)
        is_paired = op.And(op.Gather(chooser, choice) == rows, op.ReduceMax(left, [1], keepdims=0) > 0.0)
        partners = op.Where(is_paired, choice, partners)
        paired = op.Cast(is_paired, to=FLOAT)
        taken = op.Gather(paired, chooser) * op.Cast(op.Gather(choice, chooser) == rows, to=FLOAT)
        left = left * op.Unsqueeze(1.0 - paired, [1]) * (1.0 - taken)
        has_more = op.ReduceMax(left, keepdims=0) * op.ReduceMax(paired, keepdims=0) > 0.0
    return partners


@script
def same_object_pairs(boxes: Floats, scores: Floats, labels: Ints, windows: Floats) -> tuple[Ints, Ints]:
    """Return two lists of indices into all T × M detections. Equal places in them show the same object.

    A detection that has no partner in a neighbouring tile is paired with itself.
    """
    tiles, most = op.Range(0, op.Gather(op.Shape(scores), 0), 1), op.Gather(op.Shape(scores), 1)
    later = op.Unsqueeze(tiles, [1])
    # The first tile is also compared with itself, so that the loop runs at least once.
    are_neighbours = op.Or(op.And(pairwise_iou(windows, windows) > 0.0, tiles < later), tiles + later == 0)
    neighbours = op.Transpose(op.NonZero(op.Cast(are_neighbours, to=FLOAT)), perm=[1, 0])
    slots, min_iou = op.Range(0, most, 1), op.Constant(value_float=SAME_OBJECT_IOU)

    @loop_body()
    def two_tiles(turn: Int, going: Bool):  # type: ignore[no-untyped-def]
        i, j = op.Gather(op.Gather(neighbours, turn), 0), op.Gather(op.Gather(neighbours, turn), 1)
        area = clipped(op.Gather(windows, i), op.Gather(windows, j))
        ious = pairwise_iou(clipped(op.Gather(boxes, i), area), clipped(op.Gather(boxes, j), area))
        same_class = op.Unsqueeze(op.Gather(labels, i), [1]) == op.Gather(labels, j)
        merits = ious * op.Unsqueeze(op.Gather(scores, i), [1]) * op.Gather(scores, j)
        is_candidate = op.And(op.And(same_class, ious > min_iou), i > j)
        partners, own = greedy_partners(op.Where(is_candidate, merits, 0.0)), i * most + slots
        return op.Identity(going), own, op.Where(partners < 0, own, j * most + partners)

    firsts, seconds = op.Loop(op.Gather(op.Shape(neighbours), 0), True, body=two_tiles)
    return op.Reshape(firsts, [-1]), op.Reshape(seconds, [-1])


@script
def first_of_group(indices: Ints, firsts: Ints, seconds: Ints) -> Ints:
    """Return the lowest index that a chain of pairs links to each of the `indices`, which are 0 to N - 1."""
    ends, other_ends = op.Concat(firsts, seconds, axis=0), op.Concat(seconds, firsts, axis=0)
    lowest = op.Identity(indices)
    has_changed = op.ReduceMax(indices, keepdims=0) >= 0  # always true
    while has_changed:
        lowest = op.Reshape(op.Cast(lowest, to=INT64), [-1])  # tells OpenVINO the type and the rank
        now = op.ScatterElements(lowest, ends, op.Gather(lowest, other_ends), reduction="min")
        has_changed = op.ReduceMax(lowest - now, keepdims=0) > 0
        lowest = op.Identity(now)
    return lowest


@script
def group_maximum(values: Floats, best: Ints) -> Floats:
    """Return the highest `values` `[N, 4]` in each detection's group. `best` is a member of that group."""
    rows = op.Expand(op.Unsqueeze(best, [1]), op.Shape(values))
    return op.Gather(op.ScatterElements(values, rows, values, reduction="max"), best)


@script
def extended_boxes(boxes: Floats, scores: Floats, windows: Floats, best: Ints, margin: Floats) -> Floats:
    """Return the N boxes, with each one that its tile cut replaced by the box of its whole group."""
    outward = op.Constant(value_floats=[-1.0, -1.0, 1.0, 1.0])
    sides, edges = boxes * outward, windows * outward
    is_cut = op.Cast(op.And(edges - sides <= margin, group_maximum(sides, best) > edges), to=FLOAT)
    side_scores = (1.0 - is_cut) * op.Unsqueeze(scores, [1])
    is_confident = side_scores >= group_maximum(side_scores, best) * MIN_SCORE_SHARE
    whole = group_maximum(op.Where(is_confident, sides, BEFORE_ALL), best)
    return op.Where(op.ReduceMax(is_cut, [1]) > 0.0, whole, sides) * outward


@script
def merge_tiles(
    tile_boxes: Floats,
    tile_scores: Floats,
    tile_labels: Ints,
    windows: Floats,
    cores: Floats,
    overlap: Int,
) -> tuple[Floats, Ints]:
    """Return the merged boxes `[D, 4]`, best first, and the tile and the row `[D, 2]` that each came from.

    Args:
        tile_boxes: `[T, M, 4]`, in the pixels of each tile.
        tile_scores: `[T, M]`, in falling order. The padding has the score 0.
        tile_labels: `[T, M]`.
        windows, cores: The result of `place_tiles`.
        overlap: The least overlap of neighbouring tiles, in pixels.
    """
    # Only the rows that the fullest tile uses take part.
    used = op.ReduceSum(op.Cast(op.ReduceMax(tile_scores, [0]) > 0.0, to=FLOAT), [1], keepdims=0)
    most = op.Cast(op.Max(used, 1.0), to=INT64)
    labels, window = op.Slice(tile_labels, [0], most, [1]), op.Unsqueeze(windows, [1])
    boxes = clipped(op.Slice(tile_boxes, [0], most, [1]) + op.Gather(window, [0, 1, 0, 1], axis=2), window)

    margin = op.Cast(overlap, to=FLOAT) * MARGIN_SHARE
    low, high = op.Split(boxes, axis=2, num_outputs=2)
    core_low, core_high = op.Split(op.Unsqueeze(cores, [1]), axis=2, num_outputs=2)
    centres = (low + high) * 0.5
    in_core = op.Cast(op.And(centres + margin >= core_low, centres - margin < core_high), to=FLOAT)
    scores = op.Slice(tile_scores, [0], most, [1]) * op.ReduceMin(in_core, [2], keepdims=0)
    firsts, seconds = same_object_pairs(boxes, scores, labels, windows)

    # From here on, the detections are in order of falling score, so the first of a group is its best.
    all_scores = op.Reshape(scores, [-1])
    count = op.Cast(op.Max(op.ReduceSum(op.Cast(all_scores > 0.0, to=FLOAT)), 1.0), to=INT64)
    sorted_scores, order = op.TopK(all_scores, count)
    ranks, tile = op.Range(0, op.Squeeze(count), 1), order / most
    rank_of = op.ScatterElements(op.Cast(all_scores * 0.0, to=INT64), order, ranks)
    best = first_of_group(ranks, op.Gather(rank_of, firsts), op.Gather(rank_of, seconds))
    sorted_boxes = op.Gather(op.Reshape(boxes, [-1, 4]), order)
    merged = extended_boxes(sorted_boxes, sorted_scores, op.Gather(windows, tile), best, margin)

    kept = op.Squeeze(op.NonZero(op.Cast(best == ranks, to=FLOAT) * sorted_scores), [0])
    places = op.Concat(op.Unsqueeze(tile, [1]), op.Unsqueeze(order - tile * most, [1]), axis=1)
    return op.Gather(merged, kept), op.Gather(places, kept)
