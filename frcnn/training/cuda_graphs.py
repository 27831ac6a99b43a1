"""Replaying the forward and backward passes as CUDA graphs: one launch in place of some thousands.

A graph holds fixed shapes, so there is one for each padded size and each power of two of objects.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances

log = logging.getLogger(__name__)
MAX_GRAPHS = 256
# The graphs keep their memory while validation or a new shape needs as much again. A step that needs more
# than this keeps the GPU busy without them.
MAX_MEMORY_SHARE = 0.3


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class GraphedPass:
    """Calls `function` plainly for the first two batches of a shape, and from then on replays it."""

    def __init__(self, function: Callable[[Batch, Tensor], Tensor], device: torch.device) -> None:
        """`function` must add into gradients that exist already, and return a tensor with no gradient."""
        self.function, self.device = function, device
        self.graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self.calls: Counter[tuple[torch.Size, ...]] = Counter()
        self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self.enabled = True

    def __call__(self, batch: Batch, num_objects: Tensor) -> Tensor:
        if not self.enabled:
            return self.function(batch, num_objects)
        inputs = [
            num_objects,
            batch.images,
            batch.sizes,
            batch.seeds,
            *padded_objects(batch.gt).tensors().values(),
        ]
        key = tuple(each.shape for each in inputs)
        self.calls[key] += 1
        if key not in self.graphs:
            if self.calls[key] == 1 or len(self.graphs) == MAX_GRAPHS:
                return self._call(inputs)  # which chooses the kernels and uploads the constants
            if self.calls[key] == 2:
                return self._watched_call(inputs)
            try:
                self.graphs[key] = self._capture(inputs)
            except RuntimeError as error:
                self._give_up(f"the capture failed ({str(error).splitlines()[0]})")
                return self._call(inputs)
        graph, static, output = self.graphs[key]
        for target, source in zip(static, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return output.clone()

    def _call(self, inputs: list[Tensor]) -> Tensor:
        num_objects, images, sizes, seeds, boxes, labels, valid, ignore_boxes = inputs
        gt = PaddedInstances(boxes=boxes, labels=labels, valid=valid, ignore_boxes=ignore_boxes)
        return self.function(Batch(images, sizes, seeds, gt), num_objects)

    def _watched_call(self, inputs: list[Tensor]) -> Tensor:
        """A plain call that gives up on graphs if a capture would fail, or would take too much memory."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._call(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        free, _ = torch.cuda.mem_get_info(self.device)
        room = free + torch.cuda.memory_reserved(self.device)
        if waits := [each for each in caught or () if "called a synchronizing" in str(each.message)]:
            self._give_up(f"the host waits for the GPU at {waits[0].filename}:{waits[0].lineno}")
        elif torch.cuda.max_memory_allocated(self.device) > MAX_MEMORY_SHARE * room:
            self._give_up("the step needs too much of the GPU's memory")
        return output

    def _capture(self, inputs: list[Tensor]) -> _Graph:
        # Graphs of one image size share its buffer. They never run at once.
        others = (each.inputs[1] for each in self.graphs.values())
        images = next((each for each in others if each.shape == inputs[1].shape), None)
        static = [images if i == 1 and images is not None else each.clone() for i, each in enumerate(inputs)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            # The loader's thread pins memory meanwhile.
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                output = self._call(static)
            finally:
                graph.capture_end()
        return _Graph(graph, static, output)

    def _give_up(self, reason: str) -> None:
        log.info("Going on without CUDA graphs, as %s. Only the speed is affected.", reason)
        self.enabled = False
        self.graphs.clear()


def padded_objects(gt: PaddedInstances) -> PaddedInstances:
    """To a power of two, which leaves few shapes and changes no loss."""

    def pad(tensor: Tensor, at_least: int) -> Tensor:
        missing = max(at_least, 1 << (tensor.shape[1] - 1).bit_length()) - tensor.shape[1]
        return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, missing)) if missing else tensor

    return PaddedInstances(
        boxes=pad(gt.boxes, 8),
        labels=pad(gt.labels, 8),
        valid=pad(gt.valid, 8),
        ignore_boxes=pad(gt.ignore_boxes, 4),
    )
