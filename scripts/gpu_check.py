"""Run on a GPU what users run, and write one page of results that holds no private paths.

Each training is interrupted and resumed. Its weights are then scored, used to predict, explained and
exported. The images are drawn by this script. A part that fails does not stop the other parts.
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from scripts.draw_demo_data import draw_scene
from tests.drawn_shapes import write_mask_dataset, write_rotated_dataset

ROOT = Path(__file__).resolve().parents[1]
MODES = {
    "uncompiled": ["train.compile=false"],
    "compiled": ["train.compile=true"],
    "graphs": ["train.cuda_graphs=true"],
    "fp16": ["train.compile=false", "precision=fp16"],
    "masks": ["train.compile=true", "task=masks"],
    "rotated": ["train.compile=true", "task=rotated"],
}
SHAPES = {"masks": write_mask_dataset, "rotated": write_rotated_dataset}  # each task's own drawn data
TRAININGS = (
    "voc-uncompiled",
    "custom-uncompiled",
    "custom-fp16",
    "voc-compiled",
    "custom-compiled",
    "custom-graphs",
    "custom-masks",
    "custom-rotated",
)
GROUPS = ("tests", *TRAININGS, "benchmark")
FULL = ["train.steps=400", "eval.every=0"]
SMALL = [
    *("train.steps=6", "eval.every=0", "train.batch_size=2", "train.log_every=1", "data.workers=0"),
    *("model.backbone=test_resnet", "model.pretrained=false", "model.fpn_channels=16", "roi_head.hidden=32"),
    *("input.short_side=64", "proposal_target.samples=16", "proposal.post_nms_test=20"),
]
PART_SECONDS = 1800  # a part that takes longer is ended, and counts as failed
PACKAGES = ("frcnn", "torch", "torchvision", "timm", "triton")
# A path starts at a drive, a share or the root, and may hold spaces up to its last separator.
ABSOLUTE_PATH = re.compile(
    r"""(?<![\w/\\.>])(?:[A-Za-z]:[\\/]|\\\\|~?/(?=[^\s/]))(?:[^\n"':]*[\\/])?[^\s"',:)]*"""
)


class Part(NamedTuple):
    """One command of the check."""

    name: str
    words: Sequence[object]  # a Python script and its arguments
    run: Path | None = None  # the run folder, if the command trains
    interrupt: bool = False  # whether to end the training at its first checkpoint
    use_launcher: bool = True


class Result(NamedTuple):
    name: str
    passed: bool
    seconds: float
    note: str


def draw_devkit(root: Path, counts: dict[str, int]) -> None:
    """Write a VOC2007 folder under `root`, with wide and upright images. `counts` gives each split's size."""
    folder, rng = root / "VOC2007", np.random.default_rng(0)
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    for split, count in counts.items():
        names = [f"{split}_{number}" for number in range(count)]
        for number, name in enumerate(names):
            image, objects = draw_scene(rng)
            if number % 4 == 3:
                image = image.transpose(Image.Transpose.TRANSPOSE)
                objects = [(kind, (y, x, height, width)) for kind, (x, y, width, height) in objects]
            image.save(folder / "JPEGImages" / f"{name}.jpg", quality=92)
            rows = "".join(
                f"<object><name>{kind}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
                f"<xmax>{x + width}</xmax><ymax>{y + height}</ymax></bndbox></object>"
                for kind, (x, y, width, height) in objects
            )
            size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
            text = f"<annotation><filename>{name}.jpg</filename>{size}{rows}</annotation>"
            (folder / "Annotations" / f"{name}.xml").write_text(text)
        (folder / "ImageSets" / "Main" / f"{split}.txt").write_text("\n".join(names) + "\n")


def parts_of(group: str, out: Path, args: argparse.Namespace) -> Iterator[Part]:
    """Yield the commands of one of `GROUPS`, in order."""
    device = f"device={args.device}"
    if group == "tests":
        yield Part(group, ["-m", "pytest", "-q", "--tb=line", "tests/test_cuda.py"], use_launcher=False)
    elif group == "benchmark":
        size = "--backbone resnet18 --height 64 --width 96 --rois 16 --warmup 0 --rounds 1"
        size = size if args.small else "--batch 2 --height 800 --width 1333 --warmup 5 --rounds 20"
        yield Part(
            group,
            [
                "scripts/benchmark.py",
                *size.split(),
                "--device",
                args.device,
                "--json",
                out / "benchmark.json",
            ],
        )
    else:
        recipe, _, mode = group.partition("-")
        data, run = out / "data", out / group
        source = ["configs/voc.yaml", f"data.root={data}"] if recipe == "voc" else [data / "VOC2007"]
        if mode in SHAPES:
            source = [SHAPES[mode](out / f"{group}-data", *((4, 2) if args.small else (400, 60)))]
        settings = [*(SMALL if args.small else FULL), device, *MODES[mode], *args.set]
        train = ["tools/train.py", *source, *settings, "--out", run]
        yield Part(f"{group} train", train, run, interrupt=True)
        yield Part(f"{group} resume", [*train, "--resume"], run)
        if mode not in ("fp16", "graphs"):
            images = sorted((data / "VOC2007" / "JPEGImages").glob("test*"))[:4]
            yield Part(f"{group} eval", ["tools/eval.py", run, device])
            yield Part(
                f"{group} predict",
                ["tools/predict.py", run, *images, device, "--out", out / f"{group}-found"],
            )
            yield Part(f"{group} explain", ["tools/explain.py", run, device, *["--quick"] * args.small])
            yield Part(f"{group} export", ["tools/export.py", run], use_launcher=False)  # on the CPU


def run_part(part: Part, python: Sequence[str], out: Path) -> Result:
    """Run one command, with its output in a file under `out`, and return how it went."""
    log, began = out / f"{part.name.replace(' ', '-')}.txt", time.monotonic()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "utf-8"}
    interrupted = False
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*python, *map(str, part.words)], cwd=ROOT, env=environment, stdout=output, stderr=output
        )
        while process.poll() is None:
            if time.monotonic() - began > PART_SECONDS:
                process.kill()
                process.wait()
                return Result(part.name, False, PART_SECONDS, "It ran into the time limit.")
            if part.run and part.interrupt and not interrupted and any(part.run.glob("checkpoints/*.pt")):
                process.terminate()
                interrupted = True
            time.sleep(0.02)
    seconds = time.monotonic() - began
    lines = [line.strip() for line in log.read_text("utf-8", "replace").splitlines() if line.strip()]
    if part.run and interrupted and not (part.run / "metrics.json").exists():
        return Result(part.name, True, seconds, "Interrupted after its first checkpoint, as planned.")
    if process.returncode:
        return Result(
            part.name, False, seconds, " ".join([f"Exit status {process.returncode}.", *lines[-3:]])
        )
    if part.interrupt:
        return Result(part.name, False, seconds, "It ended before it could be interrupted.")
    if part.run:
        passed, note = training_outcome(part.run)
        return Result(part.name, passed, seconds, note)
    if part.name == "benchmark":
        return Result(part.name, True, seconds, benchmark_summary(out / "benchmark.json"))
    return Result(part.name, True, seconds, "".join(lines[-1:]) if part.name in ("tests", "machine") else "")


def training_outcome(run: Path) -> tuple[bool, str]:
    """Return whether a finished run compiled if it was asked to, and a summary of its speed and score."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from frcnn.evaluation.summary import ap_text

    events = EventAccumulator(str(run)).Reload()
    series = {tag: [each.value for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    scores = json.loads((run / "metrics.json").read_bytes())
    note = (
        f"{ap_text(scores)}; {statistics.median(series['train/images_per_second']):.1f} images/s; "
        f"{sum(series['train/skipped']):.0f} steps skipped"
    )
    if "train/compiled" not in series:
        return True, note
    compiled = series["train/compiled"]
    log = (run / "train.log").read_text("utf-8", "replace").splitlines()
    passed = any(compiled[-max(2, len(compiled) // 4) :])  # compiling may have been given up on the way
    warnings = [] if passed else [line for line in log if "uncompiled" in line]
    return passed, " ".join([f"{note}; {statistics.fmean(compiled):.0%} of steps compiled.", *warnings[-1:]])


def benchmark_summary(report: Path) -> str:
    """Return the main figures of each trainer in the benchmark's JSON report."""
    return "; ".join(
        f"{name}: step {each['train']['median']:.3f} s, inference {each['infer']['median']:.3f} s, "
        f"{each['peak_mb']:.0f} MB, {each['host_waits']} host waits"
        for name, each in json.loads(report.read_bytes())["contenders"].items()
    )


def describe_machine(device: str) -> str:
    """Return one line on the device, the precision and the versions in use."""
    import torch

    from frcnn.config import Config, with_settings
    from frcnn.utils.runtime import choose_runtime

    runtime = choose_runtime(with_settings(Config(), {"device": device}))
    facts = [str(runtime)]
    if runtime.device.type == "cuda":
        major, minor = torch.cuda.get_device_capability()
        gigabytes = torch.cuda.mem_get_info()[1] / 2**30
        facts += [f"capability {major}.{minor}", f"{gigabytes:.0f} GiB", f"CUDA {torch.version.cuda}"]
    facts += [platform.platform(), f"{os.cpu_count()} cores", f"Python {platform.python_version()}"]
    installed = {each.name: each.version for each in metadata.distributions()}
    return ", ".join([*facts, *(f"{name} {installed.get(name, 'absent')}" for name in PACKAGES)])


def without_paths(text: str) -> str:
    """Return `text` without absolute paths and the host's name, which may identify the user."""
    for known in sorted({str(ROOT), sys.prefix, str(Path.home())} - {os.sep}, key=len, reverse=True):
        text = text.replace(known, os.sep + "hidden")  # these may end in a name that has spaces
    text = ABSOLUTE_PATH.sub("<path>", text)
    return re.sub(rf"\b{re.escape(platform.node())}\b", "<host>", text) if platform.node() else text


def results_page(results: Sequence[Result], out: Path, args: argparse.Namespace) -> str:
    """Return the page of results as Markdown."""
    failed = [each.name for each in results if not each.passed]
    lines = ["# frcnn GPU check", "", f"{len(results) - len(failed)} of {len(results)} parts passed."]
    if args.small or args.launcher or args.set:
        options = ["--small"] * args.small + ["--launcher"] * bool(args.launcher)
        options += [f"--set {each.partition('=')[0]}" for each in args.set]
        lines.append(f"This is not the standard check. It was run with {', '.join(options)}.")
    lines += ["", "| part | result | seconds | notes |", "| --- | --- | --- | --- |"]
    for name, passed, seconds, note in results:
        note = without_paths(note.replace(str(out), "<results>")).replace("|", "/")[:400]
        lines.append(f"| {name} | {'passed' if passed else 'FAILED'} | {seconds:.0f} | {note} |")
    return "\n".join(lines) + "\n"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", nargs="?", type=Path, help="a new folder (default: runs/gpu-check-DATE)")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, help="run only these groups")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="key=value", help="settings for each training"
    )
    parser.add_argument("--device", default="cuda", help="the device, as in a config (default: cuda)")
    parser.add_argument("--small", action="store_true", help="use a tiny model and a few steps")
    parser.add_argument("--launcher", metavar="FILE", help="run each GPU command as `python FILE SCRIPT ...`")
    parser.add_argument("--describe", action="store_true", help="only print the device and the versions")
    args = parser.parse_args()
    if args.out and args.out.exists():
        parser.error(f"{args.out} exists already. Give a new folder.")
    return args


def main() -> int:
    args = parse_arguments()
    if args.describe:
        print(describe_machine(args.device))
        return 0
    out = (args.out or Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S"))).resolve()
    draw_devkit(out / "data", {"trainval": 4, "test": 2} if args.small else {"trainval": 400, "test": 60})
    python = [sys.executable, *([str(Path(args.launcher).resolve())] if args.launcher else [])]
    parts = [Part("machine", [__file__, "--describe", "--device", args.device])]
    parts += [part for group in args.only for part in parts_of(group, out, args)]

    results, page = [], out / "results.md"
    for part in parts:
        print(f"Running: {part.name}", flush=True)
        results.append(run_part(part, python if part.use_launcher else python[:1], out))
        page.write_text(results_page(results, out, args), "utf-8")  # so that Ctrl-C leaves the results so far
        if not results[0].passed:  # the device cannot be used, so every other part would fail too
            break
    print(f"\n{page.read_text('utf-8')}\nThis page is saved as {page}. Each part's output is beside it.")
    return int(not all(each.passed for each in results))


if __name__ == "__main__":
    sys.exit(main())
