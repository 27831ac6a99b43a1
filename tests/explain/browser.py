"""Finds a browser for the report's tests. As a program, it exits with 1 if there is none."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")


def find_browser(playwright):
    """Return the path of the system's Chromium or Chrome, or else of the one that Playwright downloaded."""
    paths = [*map(shutil.which, NAMES), playwright.chromium.executable_path]
    return next((path for path in paths if path and Path(path).is_file()), None)


if __name__ == "__main__":
    with sync_playwright() as running:
        sys.exit(find_browser(running) is None)
