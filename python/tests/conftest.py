from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import agents
import pytest

import keelog
from harness import World
from postgres import UrlAsPath, create_schema_url

agents.set_tracing_disabled(True)

# These modules run on PostgreSQL too.
POSTGRES_MODULES = re.compile(r"test_(tools|keyed.*|.*_(guard|crashes|turns))")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "path" in metafunc.fixturenames and POSTGRES_MODULES.fullmatch(metafunc.module.__name__):
        metafunc.parametrize("path", ["files", "postgres"], indirect=True)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Keeps every seventh crash case on PostgreSQL, unless KEELOG_ALL_CRASHES is set."""
    if "KEELOG_ALL_CRASHES" not in os.environ:
        cases = [it for it in items if it.path.stem.endswith("_crashes") and "postgres" in it.name]
        omitted = set(cases) - set(cases[::7])
        items[:] = [item for item in items if item not in omitted]


@pytest.fixture
def url() -> Iterator[str]:
    with create_schema_url() as url:
        yield url


@pytest.fixture
def path(request: pytest.FixtureRequest, tmp_path: Path) -> Path | str:
    if getattr(request, "param", "files") == "postgres":
        return UrlAsPath(request.getfixturevalue("url"), tmp_path)
    return tmp_path / "agent.keelog"


@pytest.fixture
def log(path: Path) -> Iterator[keelog.Log]:
    with keelog.Log(path) as log:
        yield log


@pytest.fixture
def world(tmp_path: Path) -> World:
    return World(tmp_path / "effects")
