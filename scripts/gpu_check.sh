#!/usr/bin/env bash
# Everything that needs a GPU, with no network: the CUDA tests, two short trainings, and the benchmark with
# its profile and its count of host waits. Results go to the folder given, or to runs/gpu-check-DATE.
# Each part has a time limit, and together they come to under 10 minutes. A failed part does not stop the rest.
set -uo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
out=${1:-runs/gpu-check-$(date +%Y%m%d-%H%M%S)}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch finds no GPU.")' || exit 1
mkdir -p "$out"
failed=()

part() { # name, seconds, arguments of python
  local name=$1 limit=$2
  shift 2
  echo "== $name"
  timeout --kill-after=3 "$limit" "$python" "$@" 2>&1 | tee "$out/$name.txt" || failed+=("$name")
}

part tests 90 -m pytest -q tests/test_cuda.py
part data 15 scripts/draw_demo_data.py "$out/data"
for precision in bf16 fp16; do
  part "train-$precision" 65 tools/train.py configs/demo.yaml "data.root=$out/data" device=cuda \
    "precision=$precision" model.pretrained=false train.batch_size=16 train.steps=600 train.optimizer=adamw \
    train.lr=0.001 train.checkpoint_epochs=100 eval.every=0 --out "$out/run-$precision"
done
benchmark() { # name, seconds, batch, settings
  part "$1" "$2" scripts/benchmark.py "${@:4}" --device cuda --batch "$3" \
    --height 800 --width 1333 --warmup 5 --rounds 20 --json "$out/$1.json"
}
benchmark benchmark-2 60 2
benchmark benchmark-16 70 16
benchmark benchmark-2-graphs 60 2 train.cuda_graphs=true
benchmark benchmark-2-compiled 150 2 train.compile=true

echo "The results are in $out. Failed: ${failed[*]:-nothing}"
[ ${#failed[@]} -eq 0 ]
