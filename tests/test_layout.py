"""Imports point down the list in docs/architecture.md."""

import ast

from tests.helpers import ROOT

LAYERS = [
    ["cli"],
    ["__init__"],
    ["api"],
    ["training"],
    ["autoconfig"],
    ["explain"],
    ["predict"],
    ["export"],
    ["inference"],
    ["weights"],
    ["evaluation"],
    ["models", "data"],
    ["stages"],
    ["anchors", "ops"],
    ["config"],
    ["structures"],
    ["utils"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def edges():
    for path in sorted((ROOT / "frcnn").rglob("*.py")):
        relative = path.relative_to(ROOT / "frcnn")
        yield from ((relative, name) for name in imports(path))


def test_imports_point_down_the_layout():
    upward = []
    for path, name in edges():
        if name.startswith("frcnn."):
            own, other = path.parts[0].removesuffix(".py"), name.split(".")[1]
            if own != other and DEPTH[own] >= DEPTH.get(other, DEPTH["__init__"]):
                upward.append(f"{path} imports {name}")
    assert upward == []


def test_only_the_builder_reads_the_config():
    readers = {
        path.as_posix()
        for path, name in edges()
        if path.parts[0] in ("models", "stages", "ops")
        and name.startswith("frcnn.config")
        and not name.startswith("frcnn.config.stages.")  # a stage takes its defaults from its section
    }
    assert readers == {"models/build.py", "models/build_head.py", "models/build_stages.py"}


def test_a_stage_knows_nothing_of_files_logging_or_the_network():
    used = {name.split(".")[0] for path, name in edges() if path.parts[0] == "stages"}
    assert used == {"collections", "dataclasses", "frcnn", "math", "torch", "typing"}


def test_every_module_is_in_a_package_that_states_its_job():
    assert [path.name for path in (ROOT / "frcnn").glob("*.py")] == ["__init__.py"]
    for folder in {path.parent for path in (ROOT / "frcnn").rglob("*.py")}:
        assert ast.get_docstring(ast.parse((folder / "__init__.py").read_text(encoding="utf-8"))), folder
