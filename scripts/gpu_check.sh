#!/usr/bin/env bash
# Runs on a GPU what users run, and ends with one page of results. Run it with --help for the options.
# On Windows, run `python -m scripts.gpu_check` instead.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
exec "$python" -m scripts.gpu_check "$@"
