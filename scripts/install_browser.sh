#!/usr/bin/env bash
# Installs Chromium for the report's tests, unless a browser is present. Fails if there is still none.
cd "$(dirname "$0")/.." || exit

has_browser() { .venv/bin/python tests/explain/browser.py; }

has_browser && exit
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium >/dev/null
else
  .venv/bin/playwright install --no-shell chromium
fi
has_browser
