"""The process that runs one other detector for scripts/benchmark_export.py.

It reads the path of an image array from each line of its input, and answers with a line of JSON. It runs in
another environment or another checkout, so it imports nothing from this one.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# A contender prepares an image, and returns the work to time. The work returns detections or None.
Contender = Callable[[np.ndarray, list[int]], Callable[[], Any]]
INFERENCE_SECTIONS = (
    "input",
    "model",
    "anchors",
    "rpn",
    "roi_head",
    "proposal",
    "anchor_target",
    "detection",
)


def yolo(name: str, classes: int) -> Contender:
    """Return the untrained network of an Ultralytics model. Resizing and NMS are left out, in its favour."""
    tasks = importlib.import_module("ultralytics.nn.tasks")
    network = tasks.DetectionModel(f"{name}.yaml", nc=classes, verbose=False).eval().fuse(verbose=False)
    network = network.to(memory_format=torch.channels_last)

    def prepare(_: np.ndarray, size: list[int]) -> Callable[[], None]:
        images = torch.rand(1, *(-(-side // 32) * 32 for side in size), 3).permute(0, 3, 1, 2)

        def work() -> None:
            with torch.inference_mode():
                network(images)

        return work

    return prepare


def released(weights: str, classes: int, settings: dict[str, Any]) -> Contender:
    """Return version 0.2 of frcnn with today's weights, and with those of the `settings` that it knows."""
    from safetensors.torch import load_file

    config, engine, file, runtime = (
        importlib.import_module(f"frcnn.{name}")
        for name in ("config", "inference.engine", "weights.file", "runtime")
    )
    defaults = config.Config().model_dump()
    known = {
        section: {key: value for key, value in settings[section].items() if key in defaults[section]}
        for section in INFERENCE_SECTIONS
    }
    own = config.Config.model_validate(known | {"device": "cpu", "precision": "fp32"})
    model = file.load_model(load_file(weights), own, classes).eval()
    opened = engine.Engine(model, own, runtime.choose_runtime(own))
    return lambda pixels, _: lambda: engine.detect_image(opened, pixels)


def main(kind: str, arguments: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the answers
    builders: dict[str, Callable[..., Contender]] = {"yolo": yolo, "released": released}
    contender = builders[kind](*json.loads(arguments))
    torch.set_num_threads(1)
    for line in sys.stdin:
        path, size = json.loads(line)
        work = contender(np.load(path), size)
        start = time.process_time()
        found = work()
        seconds = time.process_time() - start
        names = () if found is None else ("boxes", "scores", "labels")
        print(json.dumps([seconds, {name: getattr(found, name).tolist() for name in names}]), file=answers)
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
