"""Under GitHub Actions: annotations, the summary, the log, and the example workflow."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
import yaml
from manual import Shell, blocks
from servers import computed, respond
from support import ROOT, case, check, compiled_script, fake, only, provider, suite, tool

import canary

WORKFLOW = ROOT / "examples" / "github-actions" / "canary.yml"
ABSENT = check("contains", "absent")
HOSTILE = "::add-mask::x\n  ::error::a\r::warning::b ##[error]c ###[debug] ##vso[task.x]d %0A::e::"
SUITE = """
    name: shop
    cases:
      - name: good
        prompt: a
        assertions: [{type: contains, value: a}]
      - name: "50%, or: more"
        prompt: "one\\ntwo {left}"
        assertions: [{type: contains, value: 100%0A}]
      - name: unchecked
        prompt: a
"""


def obeyed(log):
    """The name, properties and message of each command, as the runner reads a stream."""
    commands, token = [], None
    for line in re.split("\r\n|\r|\n", log):
        if token:
            token = None if line.strip() == f"::{token}::" else token
        elif found := re.match(r"\s*::(\S+?)(?: (.*?))?::(.*)", line):
            pairs = (each.split("=", 1) for each in (found[2] or "").split(",") if each)
            properties = {key: unquote(value) for key, value in pairs}
            if found[1] == "stop-commands":
                token = found[3]
            else:
                commands.append((found[1], properties, unquote(found[3])))
        elif re.search(r"##\w*\[", line):
            commands.append(("legacy", {}, line))
    assert not token, "commands are still stopped"
    return commands


def places(log):
    return [(level, named.get("file"), named.get("line")) for level, named, _ in obeyed(log)]


@pytest.fixture
def actions(project, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.folder))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(project.folder / "summary"))
    monkeypatch.chdir(project.folder)
    return project


def test_failures_are_on_the_suites_lines_wherever_the_step_runs(actions, cli, monkeypatch):
    actions.write("app/tests/s.yaml", SUITE)
    actions.write("summary", "An earlier command's")
    monkeypatch.chdir("app")
    printed = cli("run", "tests/s.yaml", "--md", "../m.md", status=1).out
    file = "app/tests/s.yaml"
    assert sorted(places(printed), key=str) == [
        ("error", file, "6"),
        ("warning", file, "7"),
        ("warning", None, None),
    ]
    ((_, named, message),) = (each for each in obeyed(printed) if each[0] == "error")
    assert named["title"] == "echo/50%, or: more"
    assert message.startswith("contains: the reply lacks '100%0A'\nprompt | one two")
    assert printed.endswith("2 passed, 1 failed\n")
    assert actions.read("summary") == f"An earlier command's\n{actions.read('m.md')}"


def test_elsewhere_there_is_neither(actions, cli, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "")
    assert obeyed(cli("run", actions.file_for(SUITE), status=1).all) == []
    assert not os.path.exists("summary")


def test_stdout_has_the_json_alone(actions, cli):
    printed = cli("run", actions.file_for(SUITE), "--json", status=1)
    assert json.loads(printed.out)["failed"] == 1 and len(obeyed(printed.err)) == 3


def test_a_row_a_trace_and_bad_input_have_their_places(actions, cli):
    actions.write("rows.csv", "name,prompt\na,absent\nb,here")
    rows = actions.file_for({"cases_file": "rows.csv", "assertions": [ABSENT]})
    assert places(cli("run", rows, status=1).out) == [("error", "rows.csv", "3")]
    shutil.copytree(ROOT / "examples" / "agent-trace", "t")
    traced = cli("trace", "t/failing.json", "--policy", "t/policy.toml", status=1)
    assert places(traced.out) == [("error", "t/failing.json", "1")]
    bad = actions.file_for(SUITE.replace("prompt: a", "promt: a", 1))
    for command, status in [("run", 2), ("validate", 1)]:
        assert ("error", "suite.yaml", "4") in places(cli(command, bad, status=status).out)
    assert places(cli("run", "gone.toml", status=2).out) == [("error", None, None)]


def test_only_what_blocks_is_an_error(actions, cli):
    file = actions.file_for(suite(case(ABSENT), case(ABSENT, name="b", prompt="absent")))
    assert places(cli("run", file, "--threshold", "0.5").out) == [("warning", file, "3")]
    assert [
        level for level, *_ in places(cli("audit", file, "--min-score", "1", status=1).out)
    ] == [
        "error",
        "error",
    ]
    assert "## canary.py audit" in actions.read("summary")


def test_the_last_annotation_that_github_shows_counts_the_rest(actions, cli):
    file = actions.file_for(suite(*(case(ABSENT, name=str(n)) for n in range(25))))
    shown = obeyed(cli("run", file, status=1).out)
    assert (len(shown), shown[-1][2]) == (10, "16 more errors: see the log")


def test_the_summary_is_written_once_and_never_decides(actions, cli):
    file = actions.file_for(suite(case(check("contains", "h"))))
    cli("run", file, "--md", "summary")
    assert actions.read("summary").count("## canary.py") == 1
    actions.write("summary", b"a" * (2**20 - 10))
    assert "summary is full" in cli("run", file).err
    assert os.path.getsize("summary") == 2**20 - 10


@pytest.mark.parametrize("flags", [[], ["-v"], ["--json"]])
@pytest.mark.parametrize("command", ["run", "check", "audit"])
def test_no_text_issues_a_command(actions, cli, command, flags):
    cases = case(ABSENT, name=HOSTILE, prompt=HOSTILE), case(check("regex", "."), prompt=HOSTILE)
    file = actions.file_for(suite(*cases, name=HOSTILE))
    cli("record", file)
    printed = cli(command, file, *flags, "--md", "m.md", status=int(command == "run"))
    for name, named, _ in obeyed(printed.out) + obeyed(printed.err):
        assert name in ("error", "warning") and named.keys() - {"file", "line"} == {"title"}
    assert "##[" not in printed.all and obeyed(actions.read("m.md")) == []
    if flags == ["--json"] and command != "audit":
        assert json.loads(printed.out)["results"][0]["output"] == HOSTILE


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_marks_is_inert_in_a_report_and_whole_in_json(project, cli, seed):
    generator = random.Random(seed)
    marks = ["#", "##", "[", ":", "::", "\n", "\r", " ", "\u3000", "\\", "vso", "error"]
    texts = [f"x{''.join(generator.choices(marks, k=12))}x" for _ in range(60)]
    data = suite(*(case(ABSENT, name=f"{t}{n}", prompt=t) for n, t in enumerate(texts)))
    run = json.loads(
        printed := cli("run", project.folder / project.file_for(data), "--json", status=1).out
    )
    assert [each["output"] for each in run["results"]] == texts
    assert obeyed(printed + canary.render(run, "console") + canary.render(run, "md")) == []


APP = """
    import atexit, os, sys, time
    def reply(prompt):
        print(prompt)
        print(prompt, file=sys.__stdout__)
        os.write(2, prompt.encode())
        atexit.register(print, prompt, file=sys.stderr)
        while True:  # long past its timeout
            print(f"\\n{prompt}", flush=True)
            os.write(1, b"\\n::notice::late\\n")
            time.sleep(0.001)
"""
PLUGIN = (
    "import canary\n@canary.register_check('shows')\ndef shows(reply): return print(reply.text)"
)


@pytest.mark.parametrize("kind", ["app", "plugin"])
def test_nor_does_what_the_app_or_a_plugin_prints(actions, kind):
    data = suite(
        case(ABSENT, prompt=HOSTILE), on=provider("python", function="app.py:reply", timeout=0.3)
    )
    if kind == "plugin":
        data = suite(case(check("shows"), prompt=HOSTILE), plugins=[actions.write("p.py", PLUGIN)])
    actions.write("app.py", APP)
    done = actions.cli("run", actions.file_for(data), status=1, env={"PYTHONUNBUFFERED": ""})
    assert "::add-mask::x" in done.stderr and obeyed(done.stderr) == []
    # The runner reads both streams, and does not obey until the token. Our own lines follow that.
    ours = done.stdout[done.stdout.index("::error file") :]
    assert [level for level, *_ in obeyed(ours)] == ["error"]


SLOW_PRINTER = """
    import atexit, gc, sys, time
    class Late:
        def __str__(self):  # keeps `print` busy until the stream that it writes to is replaced
            stream = id(sys.stdout)
            while id(sys.stdout) == stream:
                time.sleep(0)
            gc.collect()
            return "late"
    def reply(prompt):
        atexit.register(time.sleep, 0.2)
        while True:
            print(Late())
"""


@pytest.mark.parametrize("entry", ["run_as_program", "main"])
def test_an_app_that_is_in_the_middle_of_a_print_does_not_crash_the_exit(actions, entry):
    actions.write("app.py", SLOW_PRINTER)
    data = suite(case(ABSENT), on=provider("python", function="app.py:reply", timeout=0.1))
    program = f"import canary; raise SystemExit(canary.{entry}())"
    # Python's debug allocator overwrites what is freed, so that any later use of it crashes.
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONMALLOC": "debug", "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-c", program, "run", actions.file_for(data)]
    done = subprocess.run(command, cwd=actions.folder, env=env, capture_output=True, text=True)
    assert done.returncode == 1 and "verdict: block" in done.stdout


def test_actionlint_accepts_the_workflow():
    done = subprocess.run([tool("actionlint"), WORKFLOW], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def weather_model(request):
    """Gives the replay example the answers that it has recorded."""
    lines = (ROOT / "examples" / "replay" / "calls.jsonl").read_text().splitlines()
    (call,) = (each for each in map(json.loads, lines) if each["request"] == request.json)
    if "text" in call:
        return respond(call["text"], content_type=call["content_type"])
    return respond(call["response"])


def test_the_workflows_steps_gate_the_replay_example(actions, server):
    shutil.copytree(ROOT / "examples" / "replay", actions.folder, dirs_exist_ok=True)
    os.remove("calls.jsonl")
    server.will(computed(weather_model))
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"]
    replay, comment = jobs["replay"], jobs["comment"]
    assert (replay["if"], comment["permissions"]) == (
        "github.event_name == 'pull_request'",
        {"pull-requests": "write"},
    )
    sent, fetched = replay["steps"][-1]["with"], comment["steps"][0]["with"]
    assert sent["name"] == fetched["name"]
    steps = {name: [s["run"] for s in job["steps"] if "run" in s][-1] for name, job in jobs.items()}
    live = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": fake(30), "RUNNER_TEMP": "tmp"}
    with Shell(actions.folder, {"canary.py ": f"{compiled_script()} "}, **live) as shell:
        shell.run(blocks("examples/github-actions/README.md", "sh")[0].strip())
        assert "no drift" in shell.run(steps["drift"])
        del shell.env["OPENAI_API_KEY"]
        actions.write("bot.py", actions.read("bot.py").replace("brief", "chatty"))
        assert places(shell.run(steps["replay"], status=1))[0] == ("error", "canary.toml", "14")
        assert ElementTree.parse("reports/junit.xml").getroot().get("failures") == "2"
        shell.replace = {"gh pr comment": "cat comment.md; echo"}
        assert "gave no verdict" in shell.run(steps["comment"])
        shell.folder /= sent["path"]
        assert "{+chatty+}" in shell.run(steps["comment"])


def test_a_saved_run_is_annotated_too(actions, cli):
    cli("run", actions.file_for(suite(case(ABSENT))), "--save", "run.json", status=1)
    assert only(json.loads(actions.read("run.json")))["location"] == "suite.json:3"
    assert places(cli("report", "run.json", status=1).out) == [("error", "suite.json", "3")]
