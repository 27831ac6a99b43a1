"""Every command, link and setting that the manual shows must exist."""

import argparse
import re
import runpy
import shlex
import sys
from contextlib import suppress

import pytest

from frcnn.cli.main import COMMANDS, main
from frcnn.config import load_config
from frcnn.config.loading import shipped_configs
from frcnn.config.validation import config_keys
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
PROGRAM = re.compile(r"(?:^|\s)(?:frcnn |(?:python )?tools/(?=\w+\.py)|python (?:-m )?(?=scripts[./]))(.*)")
PLACEHOLDERS = {"N": "2", "SIDE": "320", "STEPS": "100", "REGEX": "clip", "SCORE": "0.3", "NAME": "scoring"}


def commands(page):
    """Yield the words of each command that the page shows, after the name of the program."""
    text = page.read_text(encoding="utf-8")
    blocks = "\n".join(code for language, code in CODE_BLOCK.findall(text) if language == "bash")
    blocks = blocks.replace("\\\n", " ")
    for name, value in re.findall(r'(?m)^(\w+)="(.*)"$', blocks):
        blocks = blocks.replace(f"${name}", value)
    inline = [each for each in re.findall(r"`([^`]+)`", CODE_BLOCK.sub("", text)) if " " in each]
    for line in [*re.split(r"\n|&&", blocks), *inline]:
        if found := PROGRAM.search(re.sub(r"(^|\s)#.*", "", line)):
            # Optional parts are written in square brackets, and are tried too.
            text = re.sub(r"\[key=value \.\.\.\]|\.\.\.", "", found[1])
            words = [word if "=" in word else word.strip("[]") for word in shlex.split(text)]
            words = [re.sub(r"\b[A-Z]+$", lambda m: PLACEHOLDERS.get(m[0], m[0]), word) for word in words]
            if len(words) > 1 or line not in inline or "scripts" in words[0]:  # not just a command's name
                yield words


class Parsed(BaseException):
    """Stops a program once it has accepted its arguments."""


def stop(*_):
    raise Parsed


def parse_script_arguments(words, monkeypatch):
    path = ROOT / (words[0] if words[0].endswith(".py") else words[0].replace(".", "/") + ".py")
    if "argparse" not in path.read_text(encoding="utf-8"):
        return
    for method in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, method)
        monkeypatch.setattr(argparse.ArgumentParser, method, lambda self, parse=parse: stop(parse(self)))
    monkeypatch.setattr(sys, "argv", words)
    with pytest.raises(Parsed):
        runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_its_settings_are_valid(page, monkeypatch):
    for module in COMMANDS.values():
        monkeypatch.setattr(module, "run", stop)
    for words in commands(page):
        if words[0].startswith("scripts"):
            with monkeypatch.context() as patch:
                parse_script_arguments(words, patch)
        else:
            with suppress(Parsed):
                try:
                    main([words[0].removesuffix(".py"), *words[1:]])
                except SystemExit as exit:
                    assert exit.code == 0, words
        names = [word.removeprefix("configs/").removesuffix(".yaml") for word in words]
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/")), words
        config = next((name for name in names if name in shipped_configs()), "custom")
        load_config(config, [word for word in words if re.match(r"[\w.]+=", word)])


def test_the_commands_are_found():
    found = [words for page in PAGES for words in commands(page)]
    assert len(found) > 50 and any(words[0] == "scripts/compare_matching.py" for words in found)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    text = CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", CODE_BLOCK.sub("", target.read_text(encoding="utf-8")))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                path
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_setting_exists(page):
    keys = set(config_keys())
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    shown = re.findall(rf"`((?:{sections})\.\w+)[`=:]", page.read_text(encoding="utf-8"))
    files = (".py", ".yaml", ".json", ".jsonl", ".log", ".txt", ".safetensors", ".onnx", ".png", ".csv")
    assert {key for key in shown if not key.endswith(files)} <= keys


def test_every_dependency_has_its_licence_listed():
    page = (ROOT / "docs/licences.md").read_text(encoding="utf-8")
    libraries = re.findall(r"(?m)^[\w-]+", (ROOT / "requirements.txt").read_text())
    backbones = {load_config(name).model.backbone for name in shipped_configs()}
    assert [name for name in (*libraries, *backbones) if name not in page] == []
