"""The ONNX around the traced network: resizing and padding before it, and scaling the boxes back after.

PyTorch cannot trace these, as their shapes follow from arithmetic in floats.
"""

import onnx

from frcnn.config import Config

THRESHOLD = "score_threshold"
# Where the network joins its frame.
INPUTS = ("images", "sizes", THRESHOLD)
OUTPUTS = ("padded_boxes", "padded_scores", "padded_labels", "valid")


def put_in_frame(network: onnx.GraphProto, config: Config) -> None:
    frame = onnx.parser.parse_graph(_frame_text(config))
    public = {"", *INPUTS, *OUTPUTS, *(each.name for each in (*frame.input, *frame.output))}

    def unique(name: str) -> str:
        return name if name in public else f"frame.{name}"

    for node in frame.node:
        for names in (node.input, node.output):
            names[:] = list(map(unique, names))
    for constant in frame.initializer:
        constant.name = unique(constant.name)

    split = 1 + next(i for i, node in enumerate(frame.node) if "images" in node.output)
    nodes = [*frame.node[:split], *network.node, *frame.node[split:]]
    read = {name for node in nodes for name in node.input}
    constants = [each for each in (*network.initializer, *frame.initializer) if each.name in read]
    for part in (*nodes, *constants):
        del part.metadata_props[:]  # stack traces, with the exporting machine's paths
    network.CopyFrom(onnx.helper.make_graph(nodes, "frcnn", frame.input, frame.output, constants))


def _frame_text(config: Config) -> str:
    size, smooth = config.input, int(config.input.resize == "antialias")
    fitting = """
        shorter = ReduceMin(sides)
        longer = ReduceMax(sides)
        by_shorter = Div(short_side, shorter)
        by_longer = Div(long_side, longer)
        scale = Min(by_shorter, by_longer)"""
    return f"""
    frame (uint8[height, width, 3] image) => (float[found, 4] boxes, float[found] scores, int64[found] labels)
    <
        double short_side = {{{size.short_side}}}, double long_side = {{{size.longest}}},
        double zoom = {{{size.tile_zoom:.17f}}}, double one = {{1}}, int64 multiple = {{{size.pad_multiple}}},
        float {THRESHOLD} = {{{config.detection.score_threshold:.17f}}},
        int64[1] first_axis = {{0}}, int64[2] side_axes = {{2, 3}}, int64[2] no_padding = {{0, 0}},
        int64[4] as_corners = {{1, 0, 1, 0}}
    >
    {{
        image_size = Shape<end = 2>(image)
        sides = Cast<to = {onnx.TensorProto.DOUBLE}>(image_size)
        {"scale = Identity(zoom)" if size.tile else fitting}
        scaled = Mul(sides, scale)
        whole = {"Round" if smooth else "Floor"}(scaled)
        new_sides = Max(whole, one)
        new_size = Cast<to = {onnx.TensorProto.INT64}>(new_sides)
        sizes = Unsqueeze(new_size, first_axis)

        pixels = Cast<to = {onnx.TensorProto.FLOAT}>(image)
        batch = Unsqueeze(pixels, first_axis)
        planes = Transpose<perm = [0, 3, 1, 2]>(batch)
        resized = Resize<mode = "linear", axes = [2, 3], antialias = {smooth}, exclude_outside = {smooth}>(
            planes, , , new_size
        )
        negated = Neg(new_size)
        missing = Mod(negated, multiple)
        pads = Concat<axis = 0>(no_padding, missing)
        padded = Pad(resized, pads, , side_axes)
        images = Transpose<perm = [0, 2, 3, 1]>(padded)

        scores = Compress<axis = 0>(padded_scores, valid)
        labels = Compress<axis = 0>(padded_labels, valid)
        resized_boxes = Compress<axis = 0>(padded_boxes, valid)
        wide_boxes = Cast<to = {onnx.TensorProto.DOUBLE}>(resized_boxes)
        ratios = Div(sides, new_sides)
        factors = Gather(ratios, as_corners)
        original_boxes = Mul(wide_boxes, factors)
        boxes = Cast<to = {onnx.TensorProto.FLOAT}>(original_boxes)
    }}"""
