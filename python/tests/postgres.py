"""Schemas on the throwaway server that `tests/postgres/with-server` starts."""

from __future__ import annotations

import contextlib
import os
import secrets
import subprocess
from pathlib import Path

import pytest

SERVER_URL = os.environ.get("KEELOG_TEST_POSTGRES")
# Those of the test that is running.
_schemas: list[str] = []


class UrlAsPath(str):
    """A URL that can stand for the `path` of a test that keeps other files beside its log."""

    def __new__(cls, url: str, parent: Path):
        self = super().__new__(cls, url)
        self.parent = parent
        return self

    def with_name(self, name: str) -> Path:
        return self.parent / name

    def exists(self) -> bool:
        return True


@contextlib.contextmanager
def create_schema_url():
    if SERVER_URL is None:
        assert "CI" not in os.environ, "CI allows no test to be skipped"
        pytest.skip("needs tests/postgres/with-server")
    _schemas.append(f"test_{secrets.token_hex(8)}")
    try:
        yield f"{SERVER_URL}?schema={_schemas[-1]}"
    finally:
        _schemas.pop()


def expire_leases(pid: int) -> None:
    """Shortens the lease timeout of a process that has ended, so that no test waits for it."""
    for schema in _schemas:
        psql = Path(os.environ["KEELOG_POSTGRES_BIN"], "psql")
        sql = f"""do $$ begin
            if to_regclass('{schema}.workers') is not null then
                update {schema}.workers set lease_timeout = least(lease_timeout, '1 microsecond')
                where pid = {pid};
            end if;
        end $$"""
        subprocess.run([psql, "-qX", SERVER_URL, "-c", sql], check=True)
