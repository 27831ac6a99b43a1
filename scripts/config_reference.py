"""Writes the tables of docs/config.md from the schema. A test fails when the page is out of date."""

import inspect
import json
from pathlib import Path

from pydantic import BaseModel

from frcnn.config import Config

PAGE = Path(__file__).resolve().parents[1] / "docs" / "config.md"
MARKER = "<!-- scripts/config_reference.py writes the rest of this page from the schema. -->"


def section_text(title: str, section: BaseModel) -> str:
    defaults = section.model_dump(mode="json")
    lines = [
        f"## {title}",
        "",
        inspect.cleandoc(type(section).__doc__ or ""),
        "",
        "| key | default | meaning |",
        "| --- | --- | --- |",
    ]
    for name, field in type(section).model_fields.items():
        if not isinstance(field.default, BaseModel):
            shown = json.dumps(
                json.loads(json.dumps(defaults[name]), parse_float=lambda text: round(float(text), 4))
            )
            lines.append(
                f"| `{name}` | `{shown.strip(chr(34))}` | {' '.join((field.description or '').split())} |"
            )
    return "\n".join(lines)


def page() -> str:
    config = Config()
    sections = [section_text(f"`{name}`", value) for name, value in config if isinstance(value, BaseModel)]
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return "\n\n".join([introduction + MARKER, section_text("Top level", config), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
