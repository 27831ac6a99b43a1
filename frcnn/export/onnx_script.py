"""The names that every function in ONNX Script needs.

ONNX Script translates the source of a Python function into ONNX operators. Type checkers cannot follow it, so
these names have the type `Any`.
"""

from typing import Any

import onnxscript

OPSET = 18
op: Any = onnxscript.opset18
script: Any = onnxscript.script(onnxscript.values.Opset("frcnn", 1), default_opset=op)
# A loop body has no return annotation, because ONNX Script would apply it to the enclosing function too.
loop_body: Any = onnxscript.graph

# Single values, and tensors of any shape.
Float: Any = onnxscript.FLOAT
Int: Any = onnxscript.INT64
Bool: Any = onnxscript.BOOL
Floats: Any = Float[...]
Ints: Any = Int[...]
