"""Measure the extra memory for matching 3,000 objects against the anchors of an 800×1333 image."""

import sys
import time

import torch

from frcnn.anchors.grid import grid_for_image
from frcnn.config import Config
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.structures.padded import PaddedInstances
from scripts.stress.common import megabytes, reset_peak

OBJECTS, LIMIT_MB = 3000, 500

torch.manual_seed(0)
config = Config()
corners = torch.rand(1, OBJECTS, 2) * torch.tensor([1270, 740])
boxes = torch.cat([corners, corners + 8 + 52 * torch.rand(1, OBJECTS, 2)], dim=-1)
labels = torch.zeros(1, OBJECTS, dtype=torch.long)
grid = grid_for_image(config.anchors, 800, 1333)

reset_peak()
before, start = megabytes("VmRSS"), time.perf_counter()
targets = AnchorTargetLayer()(
    grid, PaddedInstances.ground_truth(boxes, labels), torch.tensor([[800, 1333]]), labels[:, 0]
)
seconds = time.perf_counter() - start
extra, matched = megabytes("VmHWM") - before, int(targets.stats["objects_matched"])
print(f"{len(grid.boxes):,} anchors, {matched} objects matched: {extra:.0f} MB, {seconds:.1f} s")
sys.exit(extra >= LIMIT_MB)
