"""A report never replaces a file that is worth more than it."""

import os

import pytest
from support import call, case, check, json_lines, provider, suite

pytestmark = pytest.mark.in_process
HELLO = case(check("contains", "hello"))
COMMANDS = {
    "run": ["run", "suite.json"],
    "record": ["record", "suite.json"],
    "check": ["check", "suite.json"],
    "audit": ["audit", "suite.json"],
    "report": ["report", "run.json"],
    "trace": ["trace", "trace.jsonl", "--policy", "policy.json"],
}


@pytest.fixture
def files(project, server):
    project.write("app.py", "def reply(prompt): return prompt")
    project.write("trace.jsonl", json_lines([call("search")]))
    project.write("policy.json", {"max_steps": 5})
    project.run(suite(HELLO, on=server.model()), "--record-calls", "calls.jsonl")
    data = suite(HELLO, on=provider("python", function="app.py:reply"))
    project.record(data, "--baseline", "other.json")
    project.record(data, "--save", "run.json")


def refused(project, words, flag, file):
    before = (project.folder / file).read_bytes()
    done = project.cli(*words, flag, file, status=2)
    assert (project.folder / file).read_bytes() == before and done.stdout == ""
    return done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_writes_a_report_over_a_baseline_a_cassette_or_a_program(
    project, files, command
):
    for flag, file, kind in [
        ("--save", ".canary/baseline.json", "a baseline"),
        ("--junit", "other.json", "a baseline"),
        ("--md", "calls.jsonl", "a cassette"),
        ("--html", "app.py", "a program"),
    ]:
        assert f"{file}: is {kind} already" in refused(project, COMMANDS[command], flag, file)


@pytest.mark.parametrize("file", ["other.json", "calls.jsonl", "app.py"])
def test_nor_through_a_link(project, files, file):
    os.symlink(project.folder / file, project.folder / "report.md")
    refused(project, COMMANDS["run"], "--md", "report.md")


@pytest.mark.parametrize(
    ("on", "file"),
    [
        (provider("command", cmd=["sh", "bot.sh"]), "bot.sh"),
        (provider("command", cmd=["sh", "bot"]), "bot"),
        (provider("command", cmd="sh bot.php", cwd="app"), "app/bot.php"),
        (provider("echo", system_prompt_file="prompt.md"), "prompt.md"),
    ],
)
def test_nor_over_a_file_that_the_suite_names(project, on, file):
    project.write(file, "echo hello")
    refused(project, ["run", project.file_for(suite(HELLO, on=on))], "--md", file)


@pytest.mark.parametrize(
    "words", [["record", "--baseline", "new.json"], ["run", "--record-calls", "new.json"]]
)
def test_nor_over_what_the_same_command_is_about_to_write(project, server, words):
    file = project.file_for(suite(HELLO, on=server.model()))
    project.cli(*words, file, "--save", "./new.json", status=2)
    assert not server.requests and not (project.folder / "new.json").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_report_replaces_an_earlier_one(project, files, command):
    flags = ["--save", "r.json", "--junit", "r.xml", "--md", "r.md", "--html", "r.html"]
    project.cli(*COMMANDS[command], *flags, status=0)
    for name in flags[1::2]:
        os.utime(project.folder / name, (0, 0))
    project.cli(*COMMANDS[command], *flags, status=0)
    assert all((project.folder / name).stat().st_mtime for name in flags[1::2])
