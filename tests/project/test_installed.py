"""The package, in fresh environments. What it needs comes from the wheels that tests/run keeps."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from manual import Shell, blocks, commands, text_of
from support import CANARY, ROOT, case, check, need, statuses, suite

PAGE = "docs/install.md"
_, FROM_A_CLONE, FROM_GIT, FROM_A_WHEEL = blocks(PAGE, "sh")
WHEELS = Path(sys.prefix) / "wheels"
WITH_EXTRAS = """
    packs: [json-api]
    cases:
      - name: c
        prompt: '{"a": 1}'
        assertions: [{type: json_schema, value: {required: [a]}}, {type: regex, value: a}]
"""


@pytest.fixture
def shell(project):
    """In an empty folder, where no installer can reach an index or find the checkout."""
    need(f"the wheels in {WHEELS}", WHEELS.exists())
    (project.folder / "app").mkdir()
    project.write("uv.toml", f'no-index = true\nfind-links = ["{WHEELS}"]')
    settings = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(WHEELS),
        "PIP_COMPILE": "0",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "UV_CONFIG_FILE": str(project.folder / "uv.toml"),
        "UV_CACHE_DIR": str(project.folder / "cache"),
        "UV_OFFLINE": "1",
        "UV_PYTHON": sys.executable,
        "PYTHONPATH": "",
    }
    with Shell(project.folder / "app", **settings) as started:
        yield started


def clone_in(folder):
    """Of the files as they are now, committed or not."""
    shutil.copytree(ROOT / "packs", folder / "packs")
    for name in ("canary.py", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run(git + arguments, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize(
    "block", [FROM_A_CLONE, FROM_GIT, FROM_A_WHEEL], ids=["clone", "git", "wheel"]
)
def test_installed_it_has_its_commands_its_packs_and_its_worker(project, shell, block):
    clone, environment = clone_in(project.folder / "clone"), project.folder / "environment"
    venv.create(environment, symlinks=True)
    shell.env["PIP_PYTHON"] = str(environment / "bin" / "python")  # quicker than a pip of its own
    shell.env["PATH"] = f"{environment / 'bin'}{os.pathsep}{shell.env['PATH']}"
    shell.replace["path/to/clone"] = clone
    shell.replace["https://git.example.com/you/canary.py.git"] = clone.as_uri()
    for line in commands(block):
        shell.run(line)
    shutil.rmtree(clone)

    assert shell.run("command -v canary llm-canary").count(str(environment)) == 2
    starter = "canary.yaml" if block is FROM_A_CLONE else "canary.toml"
    assert shell.run("canary init") == f"wrote {starter}. Next: canary run\n"
    assert shell.run("llm-canary run --strict").endswith("1 passed, 0 failed\n")
    project.write("app/s.json", suite(case(check("regex", "a"), prompt="[1]"), packs="json-api"))
    run = json.loads(shell.run("canary run s.json --json", status=1))
    assert statuses(run) == ["pass", "pass", "pass", "fail"]
    for wheel in shell.folder.glob("dist/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            files = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert files == {"canary.py", *(f"canary_packs/{p.name}" for p in ROOT.glob("packs/*"))}


def test_uv_brings_the_extras_and_the_worker_finds_them(project, shell):
    shutil.copy(CANARY, shell.folder)
    shutil.copytree(ROOT / "packs", shell.folder / "packs")
    project.write("app/canary.yaml", WITH_EXTRAS)
    (line,) = re.findall(r"`(uv run .+?)`", text_of(PAGE))
    printed = shell.run(f"{line} --strict")
    assert "Installed" in printed and printed.endswith("1 passed, 0 failed\n")
