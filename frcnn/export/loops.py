"""The operators that need an ONNX Loop, written in ONNX Script.

RoIAlign and Winograd's convolution make intermediate tensors that are far larger than a CPU's cache. A loop
over small blocks keeps them in the cache.
"""

from frcnn.export.onnx_script import Bool, Floats, Int, Ints, loop_body, op, script

MAX_TILES = 96  # the most tiles of 4×4 cells in one block of Winograd's convolution


@script
def greedy_survivors(yields_to: Floats, valid: Floats) -> Floats:
    """`frcnn.ops.rotated_nms.greedy_survivors`, with 1 and 0 in place of true and false."""
    survives = op.Identity(valid)
    has_changed = op.ReduceMax(valid, keepdims=0) >= 0.0  # always true
    while has_changed:
        rivals = op.ReduceMax(yields_to * op.Unsqueeze(survives, [1]), [2], keepdims=0)
        now = valid * (1.0 - rivals)
        has_changed = op.ReduceMax(op.Abs(now - survives), keepdims=0) > 0.0
        survives = op.Identity(now)
    return survives


@script
def weighted_sums(values: Floats, index: Ints, weights: Floats, block: Ints) -> Floats:
    """Return N weighted sums `[N, C]` of the rows of `values`, given `index` and `weights` `[N, taps]`."""
    count = op.Shape(index, end=1)
    blocks = (count + block - 1) / block
    padding = op.Concat([0, 0], blocks * block - count, [0], axis=0)
    index_blocks = op.Reshape(op.Pad(index, padding), op.Concat(blocks, block, [-1], axis=0))
    weight_blocks = op.Reshape(op.Pad(weights, padding), op.Concat(blocks, block, [1, -1], axis=0))

    @loop_body()
    def one_block(i: Int, going: Bool):  # type: ignore[no-untyped-def]
        sums = op.MatMul(op.Gather(weight_blocks, i), op.Gather(values, op.Gather(index_blocks, i)))
        return op.Identity(going), sums

    by_block = op.Loop(op.Squeeze(blocks), True, body=one_block)
    return op.Slice(op.Flatten(by_block, axis=3), [0], count)


@script
def winograd_conv(
    x: Floats,
    to_input: Floats,
    kernels: Floats,
    to_output: Floats,
    bias: Floats,
    as_inputs: Ints,
    as_outputs: Ints,
) -> Floats:
    """Return a 3×3 convolution of `x` `[B, H, W, C]` as `[B, H, W, K]`, by `frcnn.ops.winograd`'s method.

    Args:
        x: The channels-last input.
        to_input: `[36, 36]`, the transform of a 6×6 patch of the input.
        kernels: `[36, C, K]`, the transformed kernel.
        to_output: `[16, 36]`, the transform that gives a 4×4 tile of the output.
        bias: `[K]`.
        as_inputs, as_outputs: The shapes `[-1, C]` and `[-1, K]`.
    """
    shape = op.Shape(x)
    images, height, width = op.Gather(shape, 0), op.Gather(shape, 1), op.Gather(shape, 2)
    rows, columns = (height + 3) / 4, (width + 3) / 4
    sides = op.Shape(x, start=1, end=3)
    padding = op.Concat([0, 1, 1, 0, 0], (sides + 3) / 4 * 4 + 1 - sides, [0], axis=0)
    cells = op.Reshape(op.Pad(x, padding), as_inputs)

    # The patch of a tile is a list of 36 rows of `cells`.
    image, six, pitch = op.Unsqueeze(op.Range(0, images, 1), [1, 2]), op.Range(0, 6, 1), 4 * columns + 2
    top = image * (4 * rows + 2) + op.Unsqueeze(op.Range(0, 4 * rows, 4), [1])
    corners = op.Reshape(top * pitch + op.Range(0, 4 * columns, 4), [-1])
    within_patch = op.Reshape(op.Unsqueeze(six * pitch, [1]) + six, [36])
    count = op.Shape(corners)
    blocks = (count + MAX_TILES - 1) / MAX_TILES
    padded = op.Pad(corners, op.Concat([0], (count + blocks - 1) / blocks * blocks - count, axis=0))
    patches = op.Reshape(padded, op.Concat(blocks, [-1, 1], axis=0)) + within_patch

    @loop_body()
    def one_block(i: Int, going: Bool):  # type: ignore[no-untyped-def]
        transformed = op.MatMul(to_input, op.Gather(cells, op.Gather(patches, i)))
        products = op.MatMul(op.Transpose(transformed, perm=[1, 0, 2]), kernels)
        tiles = op.MatMul(to_output, op.Transpose(products, perm=[1, 0, 2])) + bias
        return op.Identity(going), tiles

    by_tile = op.Reshape(op.Loop(op.Squeeze(blocks), True, body=one_block), as_outputs)
    row, column = op.Unsqueeze(op.Range(0, height, 1), [1]), op.Range(0, width, 1)
    row_starts = (image * rows + row / 4) * columns * 16 + (row - row / 4 * 4) * 4
    return op.Gather(by_tile, row_starts + (column + column / 4 * 12))
