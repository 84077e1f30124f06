import os
import signal
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("support")

from servers import Server  # noqa: E402
from support import FOREIGN_VARIABLE, PYTHONS, Project, tool  # noqa: E402

import canary  # noqa: E402

# The bare tests of these topics lean on Python itself: imports, processes, sockets and encodings.
ON_EACH_PYTHON = [
    *("vendored", "project", "api", "windows", "suites", "checks", "reports"),
    *("app_providers", "http", "models"),
]


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in filter(FOREIGN_VARIABLE.search, list(os.environ)):
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True, scope="session")
def heed_ctrl_c():
    """A job in the background ignores it, and so would each process that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def project(tmp_path):
    """With every extra."""
    return Project(tmp_path)


def pytest_generate_tests(metafunc):
    if "python" in metafunc.fixturenames:
        topic = metafunc.module.__name__.removeprefix("test_")
        pythons = PYTHONS if topic in ON_EACH_PYTHON else PYTHONS[:1]
        metafunc.parametrize("python", pythons, ids=["python", "newest"][: len(pythons)])


@pytest.fixture
def bare(tmp_path, python):
    """With no package at all."""
    return Project(tmp_path, bare=True, python=python)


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
def page():
    """In headless Chromium."""
    from playwright.sync_api import sync_playwright

    quiet = [
        f"--disable-{x}" for x in ("background-networking", "component-update", "sync", "quic")
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=quiet).new_page()


@pytest.fixture
def server():
    with Server() as started:
        yield started
