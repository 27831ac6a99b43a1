"""The ONNX around the traced network: resizing and padding before it, and scaling the boxes back after.

PyTorch cannot trace these, as their shapes follow from arithmetic in floats.
"""

from typing import NamedTuple

import onnx

from frcnn.config import Config
from frcnn.inference.exported import THRESHOLD, graph_settings

# Where the network joins its frame.
INPUTS = ("blocks", "sizes", THRESHOLD)
OUTPUTS = ("resized_boxes", "all_scores", "all_labels", "valid")
FLOAT, DOUBLE, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64


class Form(NamedTuple):
    """What a graph takes."""

    batched: bool = False  # any number of images
    size: tuple[int, int] | None = None  # this height and width alone

    @property
    def is_padded(self) -> bool:
        """Whether the input has a batch axis, and the outputs have a fixed length."""
        return self.batched or self.size is not None


def put_in_frame(network: onnx.GraphProto, config: Config, form: Form) -> None:
    frame = onnx.parser.parse_graph(_frame_text(config, form))
    public = {"", *INPUTS, *OUTPUTS, *(each.name for each in (*frame.input, *frame.output))}

    def unique(name: str) -> str:
        return name if name in public else f"frame.{name}"

    for node in frame.node:
        for names in (node.input, node.output):
            names[:] = list(map(unique, names))
    for constant in frame.initializer:
        constant.name = unique(constant.name)

    split = 1 + next(i for i, node in enumerate(frame.node) if INPUTS[0] in node.output)
    nodes = [*frame.node[:split], *network.node, *frame.node[split:]]
    read = {name for node in nodes for name in node.input}
    constants = [each for each in (*network.initializer, *frame.initializer) if each.name in read]
    for part in (*nodes, *constants):
        del part.metadata_props[:]  # stack traces, with the exporting machine's paths
    network.CopyFrom(onnx.helper.make_graph(nodes, "frcnn", frame.input, frame.output, constants))


def _frame_text(config: Config, form: Form) -> str:
    settings = ", ".join(
        f"{'float' if name == THRESHOLD else 'double'} {name.removeprefix('frame.')} = {{{value:.17f}}}"
        for name, value in graph_settings(config).items()
    )
    smooth = config.input.resize == "antialias"
    return f"""
    frame {_signature(form)}
    <
        {settings}, double nothing = {{0}}, double least = {{1}},
        double twice = {{2}}, double thousand = {{1000}},
        float zero = {{0}}, float half = {{0.5}}, float one = {{1}},
        int64 multiple = {{{config.input.pad_multiple}}},
        int64 axis_0 = {{0}}, int64 axis_1 = {{1}}, int64 minus_one = {{-1}},
        int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] third = {{2}}, int64[1] two = {{2}},
        int64[1] channels = {{3}},
        int64[3] as_rows = {{0, 0, -1}}, int64[4] as_pixels = {{0, 0, -1, 3}},
        int64[4] as_corners = {{1, 0, 1, 0}}
    >
    {{
        pixels = Cast<to = {FLOAT}>({"images" if form.is_padded else "image"})
        {"batch = Identity(pixels)" if form.is_padded else "batch = Unsqueeze(pixels, first)"}
        {_new_size(smooth)}
        {_resample("batch", "turned", 0, smooth)}
        {_resample("turned", "resized", 1, smooth)}
        block = Unsqueeze(multiple, first)
        rows, columns = Split<num_outputs = 2>(multiples)
        in_blocks = Concat<axis = 0>(count, rows, block, columns, block, channels)
        blocks = Reshape(resized, in_blocks)

        ratios = Div(old_sides, new_sides)
        factors = Gather(ratios, as_corners)
        all_boxes = Mul(resized_boxes, factors)
        {_padded_outputs() if form.is_padded else _plain_outputs()}
    }}"""


def _signature(form: Form) -> str:
    if not form.is_padded:
        outputs = "float[found, 4] boxes, float[found] scores, int64[found] labels"
        return f"(uint8[height, width, 3] image) => ({outputs})"
    count, (height, width) = "batch" if form.batched else 1, form.size or ("height", "width")
    return (
        f"(uint8[{count}, {height}, {width}, 3] images) => (float[{count}, most, 4] boxes, "
        f"float[{count}, most] scores, int64[{count}, most] labels, int64[{count}] counts)"
    )


def _new_size(smooth: bool) -> str:
    """As `input_size` has it. A tie is told by multiplying, as OpenVINO's division is not exact."""
    rounded = """
        products = Mul(sides, numerator)
        scaled = Div(products, denominator)
        doubled = Mul(scaled, twice)
        halves = Round(doubled)
        nearest_half = Div(halves, twice)
        back = Mul(nearest_half, denominator)
        is_exact = Equal(back, products)
        exact = Where(is_exact, nearest_half, scaled)
        whole = Round(exact)"""
    floored = """
        scale = Div(numerator, denominator)
        scaled = Mul(sides, scale)
        whole = Floor(scaled)"""
    return f"""
        image_size = Shape<start = 1, end = 3>(batch)
        sides = Cast<to = {DOUBLE}>(image_size)
        shorter = ReduceMin(sides)
        longer = ReduceMax(sides)
        by_shorter = Div(short_side, shorter)
        by_longer = Div(long_side, longer)
        too_long = Less(by_longer, by_shorter)
        wanted = Where(too_long, long_side, short_side)
        given = Where(too_long, longer, shorter)
        is_tile = Greater(zoom, nothing)
        numerator = Where(is_tile, zoom, wanted)
        denominator = Where(is_tile, thousand, given)
        {rounded if smooth else floored}
        positive = Max(whole, least)
        new_size = Cast<to = {INT64}>(positive)
        count = Shape<end = 1>(batch)
        by_image = Concat<axis = 0>(count, two)
        sizes = Expand(new_size, by_image)

        beyond = Add(new_size, multiple)
        last = Add(beyond, minus_one)
        multiples = Div(last, multiple)
        canvas = Mul(multiples, multiple)
        old_sides = Cast<to = {FLOAT}>(image_size)
        new_sides = Cast<to = {FLOAT}>(new_size)
        canvas_sides = Cast<to = {FLOAT}>(canvas)"""


def _resample(source: str, target: str, axis: int, smooth: bool) -> str:
    """Bilinear resizing of axis 1, which then changes places with axis 2. Each new line is a weighted sum.

    ONNX's own Resize antialiases only in ONNX Runtime. The padding repeats the last line, and the backbone
    blanks it.
    """
    return f"""
        @old = Gather(old_sides, axis_{axis})
        @new = Gather(new_sides, axis_{axis})
        @padded = Gather(canvas_sides, axis_{axis})
        @step = Div(@old, @new)
        @radius = {"Max(@step, one)" if smooth else "Identity(one)"}
        @lines = Range(zero, @padded, one)
        @last_new = Sub(@new, one)
        @inside = Min(@lines, @last_new)
        @middles = Add(@inside, half)
        @row = Mul(@middles, @step)
        @centres = Unsqueeze(@row, second)

        @width = Add(@radius, @radius)
        @most = Ceil(@width)
        @taps = Range(zero, @most, one)
        @reach = Sub(@radius, half)
        @start = Sub(@centres, @reach)
        @first = Floor(@start)
        @read = Add(@first, @taps)
        @last_old = Sub(@old, one)
        @above = Max(@read, zero)
        @clipped = Min(@above, @last_old)
        @index = Cast<to = {INT64}>(@clipped)

        @at = Add(@read, half)
        @offset = Sub(@at, @centres)
        @distance = Abs(@offset)
        @nearness = Sub(@radius, @distance)
        @triangle = Relu(@nearness)
        @exists = Equal(@read, @clipped)
        @share = Where(@exists, @triangle, zero)
        @total = ReduceSum(@share, second)
        @normalised = Div(@share, @total)
        @weights = Unsqueeze(@normalised, second)

        @rows = Reshape({source}, as_rows)
        @gathered = Gather<axis = 1>(@rows, @index)
        @sums = MatMul(@weights, @gathered)
        @pixels = Reshape(@sums, as_pixels)
        {target} = Transpose<perm = [0, 2, 1, 3]>(@pixels)""".replace("@", f"{'yx'[axis]}_")


def _plain_outputs() -> str:
    return f"""
        marks = Cast<to = {FLOAT}>(valid)
        found = NonZero(marks)
        places = Transpose(found)
        boxes = GatherND(all_boxes, places)
        scores = GatherND(all_scores, places)
        labels = GatherND(all_labels, places)"""


def _padded_outputs() -> str:
    return f"""
        box_is_valid = Unsqueeze(valid, third)
        boxes = Where(box_is_valid, all_boxes, zero)
        scores = Where(valid, all_scores, zero)
        labels = Where(valid, all_labels, minus_one)
        marks = Cast<to = {INT64}>(valid)
        counts = ReduceSum<keepdims = 0>(marks, second)"""
