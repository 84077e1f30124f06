import os
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("support")

from servers import Server  # noqa: E402
from support import FOREIGN_VARIABLE, Project  # noqa: E402

import canary  # noqa: E402


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in filter(FOREIGN_VARIABLE.search, list(os.environ)):
        monkeypatch.delenv(name)


@pytest.fixture
def project(tmp_path):
    """With every extra."""
    return Project(tmp_path)


@pytest.fixture
def bare(tmp_path):
    """With no package at all."""
    return Project(tmp_path, bare=True)


@pytest.fixture(params=["urllib", "httpx"])
def either(request, tmp_path):
    """Once bare and once with the extras, which must not change a result."""
    return Project(tmp_path, bare=request.param == "urllib")


@pytest.fixture
def cli(capsys):
    """The command line in this process, which is far quicker than a new one."""

    def run(*arguments, status=0):
        code = canary.main(arguments)
        out, err = capsys.readouterr()
        assert code == status, out + err
        return SimpleNamespace(out=out, err=err, all=out + err)

    return run


@pytest.fixture
def team(project):
    """A team server with no token, whose database is in the project's folder."""
    with project.serve() as started:
        yield started


@pytest.fixture
def server():
    with Server() as started:
        yield started
