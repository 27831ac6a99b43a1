#!/usr/bin/env bash
# Installs frcnn, draws a small dataset, trains on it for three minutes, and writes a report and drawings.
# Any arguments are settings for the training, such as train.minutes=10.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh
source .venv/bin/activate
run="runs/demo-$(date +%Y%m%d-%H%M%S)"
python scripts/draw_demo_data.py data/demo
frcnn train data/demo train.minutes=3 "$@" --out "$run"
frcnn explain "$run" --quick
frcnn predict "$run" data/demo/val --out "$run/predictions"
echo "To see the losses, run: .venv/bin/tensorboard --logdir runs"
