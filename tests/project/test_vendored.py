"""The lone file, from source and with no package, however it got there."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from manual import Shell, blocks, commands, text_of
from servers import chat, computed, respond
from support import CANARY, ROOT, case, check, fake, statuses, suite

PAGE = "docs/install.md"
PLUGIN = "import canary\n@canary.register_check('loud')\ndef loud(reply): return '!' in reply.text"
RUNAWAY = check("regex", "(a+)+$")
# The worker runs these, is ended by the second, and starts again. The pack has patterns too.
CHECKS = [check("regex", "a!"), RUNAWAY, check("regex", "b"), check("loud")]
PACK_STATUSES = ["pass"] * 5
BY_PATH = blocks(PAGE, "python")[0].replace('"canary", "path/to/clone/', '"other", "')
WAYS = {
    "copied": ["canary.py"],
    "as a module": ["-m", "canary"],
    "piped": ["-"],
    "by path": ["-c", f"{BY_PATH}\nraise SystemExit(canary.main())"],
}


def start(bare, *arguments):
    with CANARY.open("rb") as source:
        command = [*bare.python, "-B", "-W", "error", *arguments]
        return subprocess.run(command, cwd=bare.folder, stdin=source, capture_output=True)


@pytest.mark.parametrize("way", WAYS)
def test_it_has_its_worker_its_plugins_and_its_packs(bare, way):
    if way != "piped":
        shutil.copy(CANARY, bare.folder)
    shutil.copytree(ROOT / "packs", bare.folder / "packs")
    plugins = [os.path.basename(bare.write("tests/plugin.py", PLUGIN))]
    data = suite(case(*CHECKS, prompt="a" * 60 + "!"), packs="support-assistant", plugins=plugins)
    done = start(bare, *WAYS[way], "run", bare.write("tests/suite.json", data), "--json")
    assert (done.returncode, done.stderr) == (1, b"")
    assert statuses(json.loads(done.stdout)) == [*PACK_STATUSES, "pass", "error", "fail", "pass"]


def test_packs_are_found_beside_a_link_and_then_beside_its_target(bare):
    file = bare.file_for(suite(case(prompt="{}"), packs=["json-api"]))
    for name in ("link", "target"):
        (bare.folder / name).mkdir()
    (bare.folder / "link" / "canary.py").symlink_to(shutil.copy(CANARY, bare.folder / "target"))
    assert b"unknown pack 'json-api'" in start(bare, "link/canary.py", "run", file).stderr
    shutil.copytree(ROOT / "packs", bare.folder / "target" / "packs")
    assert start(bare, "link/canary.py", "run", file).returncode == 0
    bare.write("link/packs/json-api.json", {"contracts": [check("contains", "absent")]})
    assert start(bare, "link/canary.py", "run", file).returncode == 1


def test_it_calls_a_model_and_does_drift_audits_traces_and_every_report(bare, server):
    server.will(chat("You have 30 days."))
    data = suite(case(check("contains", "days")), on=server.model())
    strictly = {"env": {"PYTHONWARNINGS": "error"}}
    assert bare.record(data, "--record-calls", "calls.jsonl", **strictly).stderr == ""
    server.will(chat("You have 3 days."))
    reports = [part for kind in ("md", "html", "junit", "save") for part in (f"--{kind}", kind)]
    assert bare.check(data, *reports, **strictly)["drifts"][0]["message"] == "30 became 3"
    assert all("30 became 3" in bare.read(name) for name in reports[1::2])
    assert bare.check(data, "--replay-calls", "calls.jsonl", **strictly)["verdict"] == "pass"
    assert bare.run(data, command="audit", **strictly)["survivors"]
    example = ROOT / "examples" / "agent-trace"
    trace = "trace", example / "failing.json", "--policy", example / "policy.toml"
    assert bare.cli(*trace, status=1, **strictly).stderr == ""


def test_the_manuals_lines_for_a_copy(tmp_path, python):
    """But that for uv, which test_installed.py runs."""
    others = re.findall(r"^\| `(python3 .+?)`", text_of(PAGE), re.MULTILINE)
    with Shell(tmp_path, {"path/to/clone": ROOT, "python3": f"{python} -S"}) as shell:
        printed = [shell.run(line) for line in commands(blocks(PAGE, "sh")[0]) + others]
    assert printed[1].startswith("wrote canary.toml")
    assert [text.endswith("1 passed, 0 failed\n") for text in printed[2:]] == [True] * 3


def hub_file(request):
    """As a hub serves the files of this repository."""
    name = request.path.removeprefix("/YOUR-ORG/YOUR-REPO/resolve/main/")
    if name not in ("canary.py", "packs/baseline-critical.json"):
        return respond("", 404, x_error_code="EntryNotFound")
    content = (ROOT / name).read_bytes()
    etag = f'"{hashlib.sha1(content).hexdigest()}"'
    return respond(content, etag=etag, x_repo_commit=fake(40, "0123456789abcdef"))


def test_fetched_from_a_hub_it_finds_its_pack_and_runs_its_patterns(tmp_path, server):
    server.will(computed(hub_file))
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    source = blocks(PAGE, "python")[1] + "import json; print(json.dumps([canary.__file__, scored]))"
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    file, scored = json.loads(done.stdout)
    assert file.startswith(str(tmp_path)) and os.path.islink(file)
    assert {each["contract_id"]: each["result"] for each in scored["results"]}["AI-SELF"] == "fail"
