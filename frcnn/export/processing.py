"""The ONNX operations around the traced network: resizing and padding before it, and scaling boxes after it.

They are written as ONNX text. PyTorch cannot trace them, because their shapes are computed in floats.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx

from frcnn.config import Config
from frcnn.inference.exported import COUNTS, PROCESSING_PREFIX, THRESHOLD, graph_settings

NETWORK_INPUTS = ("blocks", "sizes", THRESHOLD)
NETWORK_PREFIX = "network_"  # each output of the network is a field of `PaddedInstances` with this prefix
FIRST_OUTPUTS = ("boxes", "scores", "labels")  # programs rely on this order; other fields follow
POSITIONS = ("boxes", "corners")  # the fields that are in pixels
FLOAT, DOUBLE, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT64


class InputForm(NamedTuple):
    """The form of the images that an exported graph takes."""

    batched: bool = False  # whether it takes any number of images at once
    size: tuple[int, int] | None = None  # the only height and width that it takes
    in_loop: bool = False  # whether it takes one tile, inside a graph that takes the whole image

    @property
    def is_padded(self) -> bool:
        """Whether the input has a batch axis, and the outputs have a fixed length."""
        return self.batched or self.in_loop or self.size is not None


class OutputField(NamedTuple):
    """A field of the detections that becomes an output of the graph."""

    name: str
    element_type: str  # as ONNX's text format spells it, such as "float"
    shape: tuple[int, ...]  # of the value for one detection


def add_pre_and_postprocessing(network: onnx.GraphProto, config: Config, form: InputForm) -> None:
    """Change `network` in place, so that it takes uint8 images and gives detections in their pixels."""
    processing = onnx.parser.parse_graph(processing_text(config, form, output_fields(network)))
    ends = (*network.output, *processing.input, *processing.output)
    shared = {"", *NETWORK_INPUTS, *(each.name for each in ends)}

    def unique(name: str) -> str:
        return name if name in shared else PROCESSING_PREFIX + name

    for node in processing.node:
        for names in (node.input, node.output):
            names[:] = list(map(unique, names))
    for constant in processing.initializer:
        constant.name = unique(constant.name)

    split = 1 + next(i for i, node in enumerate(processing.node) if "blocks" in node.output)
    nodes = [*processing.node[:split], *network.node, *processing.node[split:]]
    used = {name for node in nodes for name in node.input}
    constants = [*network.initializer, *(each for each in processing.initializer if each.name in used)]
    network.CopyFrom(onnx.helper.make_graph(nodes, "frcnn", processing.input, processing.output, constants))


def processing_text(config: Config, form: InputForm, fields: Sequence[OutputField]) -> str:
    """Return the pre- and post-processing as one ONNX graph in text form, with a gap for the network."""
    constants = {name.removeprefix(PROCESSING_PREFIX): each for name, each in graph_settings(config).items()}
    settings = ", ".join(
        f"{'float' if name == THRESHOLD else 'double'} {name} = {{{value:.17f}}}"
        for name, value in constants.items()
    )
    smooth = config.input.resize == "antialias"
    return f"""
    processing {signature(form, fields)}
    <
        {settings}, double nothing = {{0}}, double least = {{1}},
        double twice = {{2}}, double thousand = {{1000}},
        float zero = {{0}}, float half = {{0.5}}, float one = {{1}},
        int64 multiple = {{{config.input.pad_multiple}}},
        int64 axis_0 = {{0}}, int64 axis_1 = {{1}}, int64 minus_one = {{-1}},
        int64[1] first = {{0}}, int64[1] second = {{1}}, int64[1] third = {{2}}, int64[1] two = {{2}},
        int64[1] channels = {{3}},
        int64[3] as_rows = {{0, 0, -1}}, int64[4] as_pixels = {{0, 0, -1, 3}},
        int64[4] as_box = {{1, 0, 1, 0}}, int64[2] as_point = {{1, 0}}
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
        boxes_factors = Gather(ratios, as_box)
        corners_factors = Gather(ratios, as_point)
        {"".join(map(_in_image_pixels, fields))}
        {_padded_outputs(fields) if form.is_padded else _plain_outputs(fields)}
    }}"""


def output_fields(network: onnx.GraphProto) -> list[OutputField]:
    """Return the fields that a graph with padded outputs gives for each detection, in the exported order."""
    fields = {}
    for output in network.output:
        name, tensor = output.name.removeprefix(NETWORK_PREFIX), output.type.tensor_type
        shape = tuple(side.dim_value for side in tensor.shape.dim[2:])
        fields[name] = OutputField(name, onnx.TensorProto.DataType.Name(tensor.elem_type).lower(), shape)
    return [
        fields[name] for name in dict.fromkeys([*FIRST_OUTPUTS, *fields]) if name not in ("valid", COUNTS)
    ]


def signature(form: InputForm, fields: Sequence[OutputField]) -> str:
    """Return the graph's input and outputs as ONNX text."""
    count, (height, width) = "batch" if form.batched else 1, form.size or ("height", "width")
    axes = (count, "most") if form.is_padded else ("found",)
    outputs = ", ".join(
        f"{each.element_type}[{', '.join(map(str, (*axes, *each.shape)))}] {each.name}" for each in fields
    )
    if form.is_padded:
        return f"(uint8[{count}, {height}, {width}, 3] images) => ({outputs}, int64[{count}] {COUNTS})"
    return f"(uint8[height, width, 3] image) => ({outputs})"


def _new_size(smooth: bool) -> str:
    """Return the operations that compute the resized and the padded size, exactly as `input_size` does.

    A size that lies halfway between two integers is detected by multiplying, because OpenVINO's division is
    not exact.
    """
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
    """Return the operations that resize axis 1 of `source` bilinearly, and then swap axes 1 and 2.

    Each new line of pixels is a weighted sum of old lines. ONNX's Resize is not used, because it antialiases
    only in ONNX Runtime. The padding repeats the last line, and the backbone later sets it to zero.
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


def _in_image_pixels(field: OutputField) -> str:
    """Return the operation that gives `all_NAME`. A field that holds positions must be scaled here."""
    name, source = field.name, NETWORK_PREFIX + field.name
    return f"""
        all_{name} = {f"Mul({source}, {name}_factors)" if name in POSITIONS else f"Identity({source})"}"""


def _plain_outputs(fields: Sequence[OutputField]) -> str:
    """Return the operations that drop the padding from the detections of a single image."""
    text = f"""
        marks = Cast<to = {FLOAT}>({NETWORK_PREFIX}valid)
        found = NonZero(marks)
        places = Transpose(found)"""
    return text + "".join(f"\n{each.name} = GatherND(all_{each.name}, places)" for each in fields)


def _padded_outputs(fields: Sequence[OutputField]) -> str:
    """Return the operations that count the detections and fill the padding: labels with -1, others with 0."""
    lines = [
        f"marks = Cast<to = {INT64}>({NETWORK_PREFIX}valid)",
        f"{COUNTS} = ReduceSum<keepdims = 0>(marks, second)",
    ]
    for field in fields:
        name, valid = field.name, f"{NETWORK_PREFIX}valid"
        for axis in range(len(field.shape)):
            lines.append(f"{name}_valid_{axis} = Unsqueeze({valid}, third)")
            valid = f"{name}_valid_{axis}"
        lines += [
            f"{name}_fill = Constant<value = {field.element_type} {{{-1 if name == 'labels' else 0}}}>()",
            f"{name} = Where({valid}, all_{name}, {name}_fill)",
        ]
    return "\n".join(lines)
