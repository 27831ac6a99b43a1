#!/usr/bin/env bash
# Makes .venv and installs the project into it. An argument names extras, as in: scripts/install.sh dev
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
if [ ! -x .venv/bin/pip ]; then
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "frcnn needs Python 3.11 or newer. Name one with PYTHON=python3.11 before the command." >&2
    exit 1
  }
  "$python" -m venv .venv
fi

wanted="$(cat requirements.txt pyproject.toml | cksum) $PWD"
stamp=".venv/installed-${1:-plain}"
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  .venv/bin/pip install --editable ".${1:+[$1]}"
  echo "$wanted" >"$stamp"
fi
