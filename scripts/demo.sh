#!/usr/bin/env bash
# Installs, draws a small dataset, trains on it, scores the result and saves pictures.
# Arguments are settings for the training, such as model.pretrained=false.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh
run="runs/demo-$(date +%Y%m%d-%H%M%S)"
.venv/bin/python scripts/draw_demo_data.py data/demo
.venv/bin/python tools/train.py configs/demo.yaml --out "$run" "$@"
.venv/bin/python tools/eval.py "$run"
.venv/bin/python tools/explain.py "$run"
echo "See the losses with: .venv/bin/tensorboard --logdir runs"
