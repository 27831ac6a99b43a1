"""frcnn's own training step and inference pass, and where the step's time goes."""

import math
import re
import statistics
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

from frcnn.config import Config, override_config, with_settings
from frcnn.models import branch, fast_conv
from frcnn.models.build import build_detector
from frcnn.stages import matching
from frcnn.stages.anchor_target import AnchorTargetLayer
from frcnn.structures.batch import Batch
from frcnn.structures.padded import PaddedInstances
from frcnn.training.trainer import Trainer
from frcnn.utils.runtime import choose_runtime
from scripts.contenders.task import BACKGROUND_BIAS, RATE, Task, ellipses

LAUNCH = re.compile(r"cu(da)?(LaunchKernel|GraphLaunch|Memcpy|Memset)")
DENSE = ("convolution", "::mm", "::addmm", "::bmm", "::baddbmm", "::linear", "_Winograd")


class Contender:
    def __init__(self, task: Task) -> None:
        settings = {
            "task": "masks" if task.with_masks else "boxes",
            "device": task.device,
            "precision": task.precision,
            "model.backbone": task.backbone,
            "proposal_target.samples": task.rois,
            "train.lr": RATE,
        }
        config = override_config(with_settings(Config(), settings, stated=True), task.overrides)
        self.model = cast(Any, build_detector(config, task.classes, load_pretrained=False))
        self.model.backbone.body.load_state_dict(task.weights)
        self.model.roi_head.classify.bias.data[0] = BACKGROUND_BIAS
        self.task, self.trainer = task, Trainer(self.model, config, choose_runtime(config), total_steps=1000)

        count, _, height, width = task.images.shape
        images = F.pad(task.images, (0, -width % 32, 0, -height % 32)).permute(0, 2, 3, 1).contiguous()
        gt = PaddedInstances.ground_truth(task.boxes, task.labels)
        if task.with_masks:
            whole = torch.tensor([0.0, 0, 56, 56]).expand_as(task.boxes)
            gt = gt.replace(box_masks=255 * ellipses(whole, 56, 56), has_mask=gt.valid)
        self.batch = tree_map(
            task.pinned, Batch(images, torch.tensor([[height, width]] * count), torch.arange(count), gt)
        )

    def train(self) -> None:
        if not self.model.training:  # a run does not set the mode at each step, as that refolds the norms
            self.model.train()
        self.trainer.step([self.batch.to(self.trainer.runtime.device)])

    def train_as_on_a_gpu(self) -> None:
        """Take one uncompiled step without the fast paths that only a CPU uses."""
        with (
            torch.compiler.set_stance("force_eager"),
            patch.object(fast_conv, "MIN_CHANNELS", math.inf),
            patch.object(branch, "trimmed", lambda index, valid: (index, valid)),
            patch.object(matching, "CPU_PAIRS", matching.GPU_PAIRS),
        ):
            self.train()

    def infer(self) -> None:
        batch = self.batch.to(self.trainer.runtime.device)
        with self.task.autocast():
            self.model.eval().detect(batch.images, batch.sizes)

    def profile(self) -> dict[str, Any]:
        """Return the waits and launches of the configured step, and the times within an uncompiled step."""
        on_gpu = {"host_waits": self._host_waits(), "launches": self._launches()} if self.task.on_gpu else {}
        self.trainer.compiled.disable()
        self.train()
        with torch.profiler.profile() as profiler:
            start = time.perf_counter()
            self.train()
            self.task.wait()
            elapsed = time.perf_counter() - start
        # On a GPU, an operator's time is its kernels'. Their own rows would count it twice.
        operators = Counter(
            {
                event.key: (event.self_device_time_total if self.task.on_gpu else event.self_cpu_time_total)
                / 1e6
                for event in profiler.key_averages()
                if event.device_type == torch.autograd.DeviceType.CPU
            }
        )
        dense = sum(self._dense_seconds(event) for event in profiler.events() or () if not event.cpu_parent)
        return {
            "stages": self._stages(),
            "operators": dict(operators.most_common(20)),
            "dense_share": dense / elapsed,
            "plain_launches": self._launches() if self.task.on_gpu else None,
            **on_gpu,
        }

    def _dense_seconds(self, event: Any) -> float:
        """Return the time that `event` spends in convolutions and matrix products, including their copies."""
        if event.device_type != torch.autograd.DeviceType.CPU:
            return 0
        if any(word in event.name for word in DENSE):
            return (event.device_time_total if self.task.on_gpu else event.cpu_time_total) / 1e6
        return sum(map(self._dense_seconds, event.cpu_children))

    def _stages(self, steps: int = 3) -> dict[str, float]:
        model, times = self.model, defaultdict(list)
        parts: dict[str, tuple[Any, str]] = {
            "backbone": (model.backbone, "forward"),
            "pyramid": (model.fpn, "forward"),
            "RPN at every anchor": (model.rpn_head, "forward"),
            "proposal layer": (model, "proposal_layer"),
            "anchor target layer": (AnchorTargetLayer, "__call__"),
            "RPN at the samples": (model.rpn_head, "at"),
            "proposal target layer": (model.roi_head, "proposal_target_layer"),
            "RoI head": (model.roi_head, "forward"),
            "backward": (torch.Tensor, "backward"),
            "optimiser": (self.trainer.optimizer, "step"),
            "whole step": (self, "train"),
        }

        def timed(name: str, work: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                self.task.wait()
                start = time.perf_counter()
                result = work(*args, **kwargs)
                self.task.wait()
                times[name].append(time.perf_counter() - start)
                return result

            return run

        with ExitStack() as stack, torch.compiler.set_stance("force_eager"):
            for name, (owner, attribute) in parts.items():
                stack.enter_context(patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
            for _ in range(steps):
                self.train()
        return {name: statistics.median(times[name]) for name in parts}

    def _launches(self) -> int:
        with torch.profiler.profile() as profiler:
            self.train()
            self.task.wait()
        return sum(event.count for event in profiler.key_averages() if LAUNCH.match(event.key))

    def _host_waits(self) -> dict[str, int]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self.train()
            torch.cuda.set_sync_debug_mode("default")
        waits = (warning for warning in caught if "called a synchronizing" in str(warning.message))
        return Counter(f"{Path(warning.filename).name}:{warning.lineno}" for warning in waits)
