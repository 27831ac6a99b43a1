import subprocess
import sys

from tests.helpers import ROOT

PROGRAM = """
import gc, signal, onnx
from frcnn.inference.runtimes import start_session

text = '<ir_version: 8, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
sessions = [start_session(onnx.parser.parse_model(text).SerializeToString(), "openvino") for _ in range(2)]
while sessions:
    del sessions[0]
    gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""


def test_ctrl_c_is_handled_after_openvino_models_are_freed():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=ROOT, text=True) == "handled\n"
