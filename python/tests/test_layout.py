"""The package's modules form no import cycle, counting deferred and type-only imports too."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1] / "package"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*")
    if path.suffix in (".py", ".pyi")
}


def find_imports(path: Path) -> Iterator[str]:
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{source}.{alias.name}"
                yield submodule if submodule in MODULES else source


def test_no_modules_form_an_import_cycle() -> None:
    graph = {name: set(find_imports(path)) for name, path in MODULES.items()}
    assert {"keelog._native", "keelog._errors"} <= graph["keelog._log"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the modules
