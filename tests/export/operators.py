"""Running one function in ONNX Script by itself."""

import onnx
import onnx.inliner
import onnxruntime

from frcnn.inference.runtimes import _openvino_core


def in_runtime(function, runtime, *example):
    """Return `function` as a Python function of arrays with the types and the ranks of `example`."""
    model = onnx.inliner.inline_local_functions(function.to_model_proto(ir_version=10))
    names = [each.name for each in model.graph.input]
    for value, array in zip(model.graph.input, example, strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = array.shape if array.size <= 2 else [None] * array.ndim
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, shape))
    if runtime == "onnxruntime":
        session = onnxruntime.InferenceSession(model.SerializeToString())
        return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))
    core, hint = _openvino_core(), {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", hint)
    return lambda *arrays: compiled(dict(zip(names, arrays, strict=True))).to_tuple()
