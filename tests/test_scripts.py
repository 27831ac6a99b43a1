import json
import subprocess
import sys

from frcnn.data.dataset import load_for_training
from scripts.draw_demo_data import draw_dataset
from tests.helpers import ROOT, settings


def test_the_demo_data_is_clean_and_has_thin_and_tiny_objects(tmp_path):
    draw_dataset(tmp_path)
    dataset = load_for_training(settings(f"data.root={tmp_path}"))
    sizes = [box[2:] - box[:2] for record in dataset.splits["val"].records for box in record.objects.boxes]
    assert (dataset.problems, dataset.held_out) == ([], False)
    assert any(height > 10 * width for width, height in sizes)
    assert any(max(size) < 9 for size in sizes)


def test_the_benchmark_gives_both_contenders_the_same_network(tmp_path):
    options = "--backbone resnet18 --height 64 --width 96 --rois 16 --warmup 0 --rounds 1 --precision fp32"
    command = [sys.executable, "-m", "scripts.benchmark", *options.split(), "--json", tmp_path / "b.json"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    report = json.loads((tmp_path / "b.json").read_text())
    ours, peer = report["contenders"]["frcnn"], report["contenders"]["torchvision"]
    assert peer["learning"] - ours["learning"] == 4 * 1025  # torchvision also has a box for the background
    assert ours["operators"] > 500 and ours["host_waits"] == 0 < peer["host_waits"]
    assert "proposal layer" in report["profile"]["stages"]
