"""The stages that filter boxes: the proposal layer, the two target layers and the detection layer.

A stage is a function of tensors. It has no weights, and it does not read files or write logs.
"""
