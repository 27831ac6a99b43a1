#!/usr/bin/env bash
# Runs pytest with every dependency at the oldest version that requirements.txt and pyproject.toml allow.
# They go into a venv of their own: FLOORS_VENV, or .venv-floors. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${FLOORS_VENV:-.venv-floors}
[ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"

pins=$("$venv/bin/python" - <<'END'
import pathlib, tomllib
extras = tomllib.loads(pathlib.Path("pyproject.toml").read_text())["project"]["optional-dependencies"]
stated = pathlib.Path("requirements.txt").read_text().splitlines() + extras["export"] + extras["dev"]
print("\n".join(stated).replace(">=", "=="))
END
)
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$pins" ]; then
  "$venv/bin/pip" install --no-compile --requirement <(echo "$pins")
  echo "$pins" >"$venv/installed"
fi
PYTHONPATH="$PWD" OMP_NUM_THREADS=1 "$venv/bin/pytest" "$@"
