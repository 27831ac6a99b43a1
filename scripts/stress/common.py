"""Helpers for the stress scripts: a small recipe, and measuring memory on Linux."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEMO = ROOT / "configs/demo.yaml"
SMALL = [
    "device=cpu",
    "model.backbone=test_resnet",
    "model.pretrained=false",
    "input.short_side=64",
    "eval.every=0",
]
SMALL += ["model.fpn_channels=16", "proposal_target.samples=32"]


def demo_data(folder: Path) -> str:
    """Draw the demo dataset in `folder`, and return the override that selects it."""
    subprocess.run([sys.executable, ROOT / "scripts/draw_demo_data.py", folder], check=True)
    return f"data.root={folder}"


def megabytes(field: str, file: str = "/proc/self/status") -> float:
    """Return a memory figure in MB. The field `VmRSS` is the resident memory, and `VmHWM` is its peak."""
    fields = dict(line.split(":", 1) for line in Path(file).read_text().splitlines())
    return int(fields[field].split()[0]) * 1024 / 1e6


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")
