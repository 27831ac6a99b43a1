"""Turning the graph for one tile into a graph that takes a whole image, runs each tile, and merges them."""

import onnx
import onnx.inliner

from frcnn.config import Config
from frcnn.export import tile_merging
from frcnn.export.onnx_script import OPSET
from frcnn.export.processing import INT64, InputForm, OutputField, output_fields, signature
from frcnn.inference.exported import OVERLAP, TILE, graph_settings

PREFIX = "tiling_"  # of the values around the graph of one tile; the text below writes it as @


def for_whole_images(one_tile: onnx.ModelProto, config: Config) -> onnx.ModelProto:
    """Return a model that runs `one_tile` in a loop. `one_tile` must have the padded form for one image."""
    inner, settings = one_tile.graph, graph_settings(config)
    fields = output_fields(inner)
    model = onnx.parser.parse_model(_text(fields, one_tile.ir_version).replace("@", PREFIX))
    model.functions.extend(
        each.to_function_proto() for each in vars(tile_merging).values() if hasattr(each, "to_function_proto")
    )
    model = onnx.inliner.inline_local_functions(model)
    del model.opset_import[1:]

    body = next(node for node in model.graph.node if node.op_type == "Loop").attribute[0].g
    crop, ends = [*body.node[: -len(fields)]], [*body.node[-len(fields) :]]
    body.ClearField("node")
    body.node.extend([*crop, *inner.node, *ends])
    renamed = {each.name: f"{PREFIX}padded_{each.name}" for each in fields}
    for node in body.node:
        node.output[:] = [renamed.get(name, name) for name in node.output]
    for constant in inner.initializer:  # the settings stay at the top, where they can be changed
        (model.graph if constant.name in settings else body).initializer.append(constant)
    for name in (TILE, OVERLAP):
        model.graph.initializer.append(onnx.helper.make_tensor(name, INT64, [], [int(settings[name])]))
    return model


def _text(fields: list[OutputField], ir_version: int) -> str:
    """Return the model as ONNX text, with a gap in the loop for the graph of one tile."""

    def for_each_field(text: str, separator: str = "\n") -> str:
        return separator.join(text.format(name=each.name) for each in fields)

    others = "\n".join(f"{each.name} = GatherND(@tiles_{each.name}, @places)" for each in fields[1:])
    return f"""
    <ir_version: {ir_version}, opset_import: ["" : {OPSET}, "frcnn" : 1]>
    frcnn {signature(InputForm(), fields)}
    <bool @true = {{1}}, int64 @zero = {{0}}>
    {{
        @size = Shape<end = 2>(image)
        @windows, @cores = frcnn.place_tiles(@size, {TILE}, {OVERLAP})
        @whole_windows = Cast<to = {INT64}>(@windows)
        @shape = Shape(@windows)
        @count = Gather(@shape, @zero)
        {for_each_field("@tiles_{name}", ", ")} = Loop(@count, @true) <
            body = tile (int64 @turn, bool @going)
            => (bool @still_going, {for_each_field("@tile_{name}", ", ")})
            <int64[2] @top_left = {{1, 0}}, int64[2] @bottom_right = {{3, 2}}, int64[1] @first = {{0}}>
            {{
                @still_going = Identity(@going)
                @window = Gather(@whole_windows, @turn)
                @starts = Gather(@window, @top_left)
                @ends = Gather(@window, @bottom_right)
                @pixels = Slice(image, @starts, @ends)
                images = Unsqueeze(@pixels, @first)
                {for_each_field("@tile_{name} = Squeeze(@padded_{name}, @first)")}
            }}
        >
        boxes, @places = frcnn.merge_tiles(
            @tiles_boxes, @tiles_scores, @tiles_labels, @windows, @cores, {OVERLAP}
        )
        {others}
    }}"""
