#!/usr/bin/env bash
# Installs what it needs, then runs ruff, mypy and pytest. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install.sh dev,export
scripts/install_browser.sh &
browser=$!
trap wait EXIT # a failed check must not leave the installation running
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
wait "$browser" ||
  trap 'echo "The browser tests of the report were SKIPPED: Chromium is missing, and could not be installed." >&2' EXIT
# One process runs all tests of a file, so that the file's fixtures are made only once.
OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder "$@"
