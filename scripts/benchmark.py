"""Compare the speed of frcnn with torchvision, and with Detectron2 if an interpreter that has it is given.

Each framework runs in its own process, so that its memory is measured separately. They take turns after each
step, so a change in the machine's speed affects all of them equally. docs/performance.md has the figures.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import timm
import torch

from frcnn.config import Config, with_settings
from frcnn.utils.errors import UserError
from frcnn.utils.runtime import choose_runtime
from frcnn.utils.tables import table

ROOT = Path(__file__).resolve().parents[1]
CLASSES, OBJECTS = 20, 8


class Worker:
    """The process that runs one framework."""

    def __init__(self, name: str, python: str, task: Path, stack: ExitStack) -> None:
        self.name = name
        command = [python, "-m", "scripts.contenders.worker", name, str(task)]
        self.process = stack.enter_context(
            subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def ask(self, request: str) -> Any:
        """Send one request to the process, and return its answer."""
        assert self.process.stdin and self.process.stdout
        print(request, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"{self.name} failed at '{request}'. Its error is above.")
        return json.loads(answer)


def make_task(args: argparse.Namespace, device: str, precision: str) -> dict[str, Any]:
    """Return the images, objects and backbone weights that every framework gets."""
    torch.manual_seed(0)
    limits = torch.tensor([args.width, args.height])
    sizes = limits * 2 ** torch.empty(args.batch, OBJECTS, 2).uniform_(-4, -0.5)
    corners = (limits - sizes) * torch.rand(args.batch, OBJECTS, 2)
    weights = timm.create_model(args.backbone, num_classes=0).state_dict()
    for key, tensor in weights.items():
        if key.endswith(".weight") and not tensor.any():
            tensor.fill_(0.2)  # timm starts each block's last norm at 0, which would switch the block off
    return {
        "device": device,
        "precision": precision,
        "backbone": args.backbone,
        "rois": args.rois,
        "classes": CLASSES,
        "overrides": args.overrides,
        "autotune": args.autotune,
        "images": torch.randint(256, (args.batch, 3, args.height, args.width), dtype=torch.uint8),
        "boxes": torch.cat([corners, corners + sizes], dim=-1),
        "labels": torch.randint(CLASSES, (args.batch, OBJECTS)),
        "with_masks": args.masks,
        "weights": dict(weights),
    }


def in_turns(workers: list[Worker], request: str, warmup: int, rounds: int) -> list[dict[str, float]]:
    """Return each worker's median, lowest and highest time for `request`."""
    times = [[worker.ask(request) for worker in workers] for _ in range(warmup + rounds)][warmup:]
    return [
        {"median": statistics.median(own), "min": min(own), "max": max(own)}
        for own in zip(*times, strict=True)
    ]


def measure(args: argparse.Namespace) -> dict[str, Any]:
    runtime = choose_runtime(with_settings(Config(), {"device": args.device, "precision": args.precision}))
    pythons = {"frcnn": sys.executable, "torchvision": sys.executable, "detectron2": args.detectron2}
    with ExitStack() as stack:
        task = Path(stack.enter_context(tempfile.TemporaryDirectory()), "task.pt")
        torch.save(make_task(args, str(runtime.device), runtime.precision), task)
        workers = [Worker(name, python, task, stack) for name, python in pythons.items() if python]
        about = [worker.ask("about") for worker in workers]
        training = in_turns(workers, "train", args.warmup, args.rounds)
        memory = [worker.ask("memory") for worker in workers]
        inference = in_turns(workers, "infer", args.warmup, args.rounds)
        counts = [worker.ask("counts") for worker in workers]
        profile = workers[0].ask("profile")
    return {
        "settings": {key: value for key, value in vars(args).items() if key not in ("json", "detectron2")},
        "hardware": f"{runtime}, {os.cpu_count()} {torch.backends.cpu.get_cpu_capability()} cores",
        "contenders": {
            worker.name: {
                **about[i],
                "train": training[i],
                "infer": inference[i],
                "peak_mb": memory[i],
                **counts[i],
            }
            for i, worker in enumerate(workers)
        },
        "profile": profile,
    }


def as_text(report: dict[str, Any]) -> str:
    ours, profile = report["contenders"]["frcnn"], report["profile"]

    def timing(figures: dict[str, Any], key: str) -> list[str]:
        own = figures[key]
        return [
            f"{own['median']:.4f} ({own['min']:.4f} to {own['max']:.4f})",
            f"{own['median'] / ours[key]['median']:.2f}×",
        ]

    rows = [
        [
            name,
            each["torch"],
            each["learning"],
            *timing(each, "train"),
            *timing(each, "infer"),
            round(each["peak_mb"]),
            each["operators"],
            each["host_waits"],
        ]
        for name, each in report["contenders"].items()
    ]
    header = [
        "",
        "torch",
        "learning weights",
        "training step, s",
        "ratio",
        "inference, s",
        "ratio",
        "peak MB",
        "operators",
        "host waits",
    ]
    parts = [
        f"{report['hardware']}\n{report['settings']}",
        table(header, rows),
        table(["frcnn's step, by stage", "ms"], [(name, 1000 * s) for name, s in profile["stages"].items()]),
        table(["by operator", "ms"], [(name, 1000 * s) for name, s in profile["operators"].items()]),
        f"Convolutions and matrix products: {profile['dense_share']:.0%} of the step",
    ]
    if "host_waits" in profile:
        parts.append(
            f"Launches in a step: {profile['launches']}, and {profile['plain_launches']} without CUDA graphs"
        )
        parts.append(f"Host waits in a step, by place: {profile['host_waits']}")
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument(
        "--backbone", choices=["resnet18", "resnet50"], default="resnet50", help="the backbone under the FPN"
    )
    parser.add_argument(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="used by every framework",
    )
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    numbers = {"batch": 2, "height": 480, "width": 640, "rois": 512, "warmup": 2, "rounds": 7}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=" ")
    parser.add_argument("--autotune", action="store_true", help="set cudnn.benchmark in every framework")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="frcnn's settings, such as train.compile=true"
    )
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--masks", action="store_true", help="time Mask R-CNN instead of Faster R-CNN")
    either.add_argument("--detectron2", metavar="PYTHON", help="an interpreter that has Detectron2")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    try:
        report = measure(args)
    except UserError as error:
        sys.exit(f"error: {error}")
    print(as_text(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
