"""Exporting a whole detector as an ONNX graph, and checking that graph against PyTorch."""
