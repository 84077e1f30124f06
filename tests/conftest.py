import os
import shutil
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("support")

from servers import Server  # noqa: E402
from support import FOREIGN_VARIABLE, PYTHONS, InProcessProject, Project, tool  # noqa: E402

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
def ram_folder(tmp_path):
    """A folder in memory, where SQLite never waits for a disk. It is `tmp_path` on a system that
    has no RAM disk with 256 MB free."""
    ram_disk = "/dev/shm"
    if not os.access(ram_disk, os.W_OK) or shutil.disk_usage(ram_disk).free < 2**28:
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(dir=ram_disk) as folder:
        yield Path(folder)


@pytest.fixture
def project(request, tmp_path):
    """With every extra. The marks `in_ram` and `in_process` make it quicker: see pyproject.toml."""
    has_mark = request.node.get_closest_marker
    folder = request.getfixturevalue("ram_folder") if has_mark("in_ram") else tmp_path
    if has_mark("in_process"):
        return InProcessProject(folder, request.getfixturevalue("capsys"))
    return Project(folder)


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
